"""The order of a model's training calls: one at a time, and any requested pretraining first."""

import contextlib
import weakref
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from ..errors import ConfigurationError, DataError, MemoryBudgetError
from ..network.state import ModelState
from ..options.groups import RunOptions
from .run import Losses, Run

Epochs = Generator[Losses, None, None]


@dataclass
class CallOrder:
    """``request`` is pretraining that was asked for without data. It stands until it has ended."""

    request: RunOptions | None = None
    has_request_begun: bool = False
    _open: "weakref.ref[Any] | None" = None

    def copy(self) -> "CallOrder":
        return CallOrder(self.request, self.has_request_begun)

    def set_request(self, options: RunOptions | None) -> None:
        self.request, self.has_request_begun = options, False

    def require_no_waiting_request(self) -> None:
        if self.request and not self.has_request_begun:
            raise DataError(
                "pretrain() was called without data and has not run yet. Call finetune or train "
                "with data first."
            )

    def train(self, model: ModelState, options: RunOptions, train: Any, valid: Any) -> Losses:
        run = Run(model, options, train, valid)
        _exhaust(self.start(model, run, train, valid))
        return run.latest

    def start(self, model: ModelState, run: Run, train: Any, valid: Any) -> Epochs:
        request = self.request
        if request and run.team.is_alone:  # The call that brings the data says who has it.
            request = replace(request, sharing=replace(request.sharing, distributed=False))
        requested = Run(model, request, train, valid) if request else None
        self.close_open_run()
        if requested:
            with run.team.reporting():
                _require_memory_for_all(requested, run)  # Now, not after hours of pretraining.
        epochs = self._epochs(requested, run)
        self._open = weakref.ref(epochs)
        # Runs at exit too. Left to the interpreter's shutdown, closing could no longer save.
        weakref.finalize(epochs, _close_if_idle, self._open)
        return epochs

    def _epochs(self, requested: Run | None, run: Run) -> Epochs:
        if requested:
            self.has_request_begun = True
            _exhaust(requested.epochs())
            self.set_request(None)
        yield from run.epochs()

    def close_open_run(self) -> None:
        """Two runs cannot share the weights, so an abandoned ``itertrain`` is closed first."""
        if self._open and not _close_if_idle(self._open):
            raise ConfigurationError(
                "this model is being trained, so a callback or another thread cannot train, "
                "move or load it. Wait until the call returns, or work on a copy."
            )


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
