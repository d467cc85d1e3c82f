"""Ordinary backpropagation through the whole net, as in ``algo="rmsprop"``."""

from .base import Algorithm


class Whole(Algorithm):
    """Trains all layers in one stage. The name of any update rule selects it.

    The defaults of ``Algorithm`` do exactly this, so it overrides nothing.
    """
