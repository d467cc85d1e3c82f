"""Starts a model's training calls: one at a time, and after any deferred pretraining."""

import contextlib
import time
import weakref
from dataclasses import replace
from typing import Any

from ..core.errors import ConfigurationError, MemoryBudgetError
from ..network.state import ModelState
from ..options.groups import RunOptions
from .run import Epochs, Losses, Run


def train_to_end(model: ModelState, options: RunOptions, train: Any, valid: Any) -> Losses:
    """Run a whole call, and return its last losses."""
    run = Run(model, model.draft(), options, train, valid)
    _exhaust(start(model, run, train, valid))
    return run.latest


def start(model: ModelState, run: Run, train: Any, valid: Any) -> Epochs:
    """Make ``run`` the model's open run, and return its epochs."""
    options = model.deferred_pretraining
    if options and run.group.is_single_process:  # This call's choice holds for both.
        options = replace(options, sharing=replace(options.sharing, distributed=False))
    if options and run.is_migrated:  # It has to give the weights that the saved run began with.
        options = replace(options, chooser=None)
    valid = run.held_out_share or valid  # Pretraining must not see the rows that validate later.
    pretraining = options and Run(model, run.draft.draft(), options, train, valid)
    close_open_run(model)
    if pretraining:
        halfway = (time.monotonic() + run.deadline) / 2
        pretraining.deadline = min(pretraining.deadline, halfway)
        with run.group.propagating_errors():
            _require_memory_for_all(pretraining, run)  # Now, not after hours of pretraining.
    epochs = _after(model, pretraining, run) if pretraining else run.epochs()
    model.open_run = weakref.ref(epochs)
    # Runs at exit too. Left to the interpreter's shutdown, closing could no longer save.
    weakref.finalize(epochs, _close_if_idle, model.open_run)
    return epochs


def close_open_run(model: ModelState) -> None:
    """Close an abandoned ``itertrain``, since two runs cannot share the weights."""
    if model.open_run and not _close_if_idle(model.open_run):
        raise ConfigurationError(
            "this model is being trained, so a callback or another thread cannot train, move or "
            "load it. Wait until the call returns, or work on a copy."
        )


def _after(model: ModelState, pretraining: Run, run: Run) -> Epochs:
    model.has_deferred_begun = True
    _exhaust(pretraining.epochs())
    model.defer_pretraining(None)
    run.draft.adopt(model)  # It was made before the pretraining.
    yield from run.epochs()


def _require_memory_for_all(*runs: Run) -> None:
    refusals = []
    for run in runs:
        try:
            run.check_memory()
        except MemoryBudgetError as refusal:
            refusals.append(refusal.with_traceback(None))
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.needed_bytes)


def _close_if_idle(reference: "weakref.ref[Any]") -> bool:
    epochs = reference()
    if epochs and epochs.gi_running:
        return False
    if epochs:
        epochs.close()
    return True


def _exhaust(epochs: Epochs) -> None:
    with contextlib.closing(epochs):
        for _ in epochs:
            pass
