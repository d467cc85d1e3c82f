"""Training the whole net at once."""

from .base import Algorithm


class Whole(Algorithm):
    pass
