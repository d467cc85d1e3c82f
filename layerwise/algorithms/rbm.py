"""Restricted Boltzmann machines."""

from .base import Algorithm


class BoltzmannMachines(Algorithm):
    name = "rbm"
    uses_targets = False
    is_staged = True
