"""Runs in the process that owns the simulated card, whose installation cannot be undone."""

import gc
import warnings

import torch

import layerwise

from . import simulated_card

CAPACITY = 4 * 10**9


def start():
    torch.set_num_threads(1)
    simulated_card.install(CAPACITY)
    gc.freeze()  # Or each call's collection would go through all of torch.
    gc.disable()


def call(function, *args):
    gc.collect(), gc.collect()  # What the first one's finalizers let go of may be a cycle too.
    torch.card.capacity = CAPACITY
    torch.card.reset_peak_memory_stats()
    assert torch.card.memory_allocated() == 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", layerwise.TrainingWarning)
        return function(torch.card, *args)
