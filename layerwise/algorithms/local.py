"""Local learning."""

from .base import Algorithm


class Local(Algorithm):
    name = "local"
