"""Stacked autoencoders."""

from .base import Algorithm


class Reconstruction(Algorithm):
    name = "pretrain"
    other_names = ("unsupervised",)
    uses_targets = False
    is_staged = True
