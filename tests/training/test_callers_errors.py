"""An exception in the caller's loss, module or schedule saves the last whole update."""

import errno
import os

import pytest
import torch

import layerwise
from layerwise.checkpoint.opening import open_saved
from layerwise.training.step import Step

from ..helpers import assert_same_weights, ignore_advice, learned, regression, regressor

pytestmark = [ignore_advice, pytest.mark.filterwarnings("ignore:.*couples rows")]


class Tripwire(torch.nn.Module):
    def __init__(self, trip):
        super().__init__()
        self.trip = trip

    def forward(self, x):
        self.trip("module" if self.training else "validation")
        if x.requires_grad:
            x.register_hook(lambda gradient: self.trip("backward"))
        return x * 1


def run(path, place=None, error=None):
    """In ``place``, it raises at the second call after six updates."""
    updates, calls = [0], []

    def trip(here):
        if here == place and updates[0] >= 6:
            calls.append(here)
            if len(calls) == 2:
                raise error

    def schedule(done):
        updates[0] = done
        trip("schedule")
        return 1.0

    def loss(outputs, targets):
        trip("loss")
        return (outputs - targets) ** 2

    module = torch.nn.Sequential(torch.nn.BatchNorm1d(9), Tripwire(trip)).double()
    return regressor([6, 9, module, 3], loss=loss).finetune(
        regression(128),
        regression(128),
        epochs=3,
        momentum=0.9,
        micro_batch=16,
        schedule=schedule,
        save_progress=path,
        resume=bool(path),
    )


@pytest.mark.parametrize(
    ("place", "error", "updates"),
    [
        ("schedule", ZeroDivisionError, 7),
        ("schedule", SystemExit, 7),
        ("loss", RuntimeError, 6),
        ("module", KeyboardInterrupt, 6),
        ("backward", ZeroDivisionError, 6),
        ("validation", ZeroDivisionError, 8),
    ],
)
def test_the_run_is_saved_and_resumes_exactly(place, error, updates, path):
    with pytest.raises(error):
        run(path, place, error)
    with open_saved(path) as saved:
        assert saved.run.progress.current.updates == updates
    resumed, unbroken = run(path), run(None)
    assert_same_weights(resumed, unbroken)
    assert learned(resumed) == learned(unbroken)


def test_half_an_update_is_never_saved(path, monkeypatch):
    apply, calls = Step.apply, []

    def failing(step, scalars):
        apply(step, scalars)
        calls.append(1 / (3 - len(calls)))

    monkeypatch.setattr(Step, "apply", failing)
    with pytest.raises(ZeroDivisionError):
        run(path)
    assert os.listdir(path.parent) == []


def test_a_save_that_fails_too_does_not_hide_the_error(path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.warns(layerwise.TrainingWarning, match="disk is full"), pytest.raises(KeyError):
        run(path, "loss", KeyError)
