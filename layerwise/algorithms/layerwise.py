"""Greedy layerwise training on the targets."""

from .base import Algorithm


class Layerwise(Algorithm):
    name = "layerwise"
    other_names = ("supervised",)
    is_staged = True
    compares_depths = True
