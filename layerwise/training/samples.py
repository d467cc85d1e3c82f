"""Samples of what the caller's losses, heads and schedules compute. A file cannot hold their code.

A sample is a few numbers from fixed inputs. It is compared with a tolerance, so that a run still
resumes on another device or with other threads.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend import devices, modes
from ..backend.torch_internals import DropoutNd
from ..checkpoint.progress import Progress
from ..core import seeds
from ..network.layers.module import ModuleLayer
from ..network.losses import Loss
from ..network.modules.runner import GENERATORS, seeded
from ..network.state import ModelState
from ..optim import schedules
from ..planning.job import Job

Sample = list[float] | None  # ``None`` if the code refused these inputs, or is random.
Samples = dict[str, list[Sample]]

_ROWS, _NUMBERS, _TOLERANCE = 8, 16, 1e-3
_SCALES = 0.01, 1.0, 30.0, 1e3, 1e5  # A loss may have a threshold, in the caller's own units.
_LENGTH = 16  # Of an axis that may have any length.
_MAX_ELEMENTS = 2**18  # Larger rows go two at a time.


def take(job: Job) -> Samples:
    """Return the samples of each callable loss, module and head, by the words that name it."""
    model, samples = job.model, {}
    for number, loss in enumerate(model.losses if job.stages[0].algorithm.uses_targets else (), 1):
        if loss.function:
            name = "the loss" if len(model.losses) == 1 else f"loss {number}"
            samples[name] = _of_loss(model, loss)
    # Every file has the outputs of the model's modules, but those are taken without dropout.
    for layer in model.network.module_layers:
        samples[f"the module {layer.name}"] = [_dropout_rates(layer)]
    for stage in (stage for stage in job.stages if callable(stage.options.staging.head)):
        for layer in stage.networks(model)[1].module_layers:
            if (
                f"the module {layer.name}" not in samples
            ):  # A new head's weights come from the seed.
                own = [layer.sample_output() or None, _dropout_rates(layer)]
                samples[f"the head of stage {stage.number}"] = own
    return samples


def differences(saved: Any, current: Samples) -> list[str]:
    """Name what computes other values than it did. Files before format 5 have no samples."""
    return [
        f"{name} computes other values than it did"
        for name, ours in current.items()
        if isinstance(saved, dict) and isinstance(theirs := saved.get(name), list)
        if not all(map(_agree, theirs, ours))
    ]


def schedule_differences(progress: Progress, job: Job) -> Iterator[str]:
    """Name a callable schedule that gives other factors for the updates that were made."""
    for point in progress.scheduled:
        options = job.stages[point.stage].options.optimizer
        now = schedules.factors(options, point.updates, total_updates=1, halvings=0)[1]
        if callable(options.schedule) and not math.isclose(now, point.factor, rel_tol=1e-6):
            yield f"schedule({point.updates}) was {point.factor:.7g} and is now {now:.7g}"
            return


def _agree(saved: Any, current: Sample) -> bool:
    if saved is None or current is None:
        return True
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return math.dist(saved, current) <= _TOLERANCE * math.hypot(*current)
    return False


def _sample(compute: Callable[[], Tensor], device: torch.device, seed: int = 0) -> Sample:
    """Return a few sums of the result's values, in which each value has a sign of its own."""
    try:
        with (
            seeded(("sample", seed), device, GENERATORS),
            modes.computing(device, with_gradients=False),
        ):
            values = compute().detach().flatten().to(devices.HOST).double().numpy()
    except Exception:  # It may reject made-up rows and still be right for the real ones.
        return None
    signs = seeds.generator("signs").integers(0, 2, len(values), np.int8) * 2 - 1
    values = np.where(np.abs(values) < 1e100, values, 0) * signs
    return [float(values[start::_NUMBERS].sum()) for start in range(min(_NUMBERS, len(values)))]


def _of_loss(model: ModelState, loss: Loss) -> list[Sample]:
    alone = replace(loss, logits=None, units=None)
    pattern = model.network.by_output[loss.output].output_shape
    shape = tuple(size or _LENGTH for size in pattern)
    rows = _ROWS if math.prod(shape) <= _MAX_ELEMENTS else 2

    def compute(scale: float | None, device: torch.device) -> Tensor:
        values = seeds.generator("sample").normal(0, scale or 1, (2, rows, *shape))
        output, targets = torch.from_numpy(values).to(model.dtype).to(device)
        if model.has_labels:
            output, targets = output.clamp(-8, 8).softmax(dim=-1), targets.argmax(dim=-1)
        elif not scale:  # Most losses accept outputs between 0 and 1, and targets of 0 or 1.
            output, targets = output.sigmoid(), (targets > 0).to(model.dtype)
        return alone.unreduced({loss.output: output}, targets, model.dtype)

    def sampled(scale: float | None, device: torch.device) -> Sample:
        once, twice = (_sample(partial(compute, scale, device), device, seed) for seed in (0, 1))
        return once if _agree(once, twice) else None

    # Values out of a loss's range raise an error on the host, but they can break a card.
    scales = () if model.is_classifier else _SCALES
    return [sampled(None, model.device), *(sampled(scale, devices.HOST) for scale in scales)]


def _dropout_rates(layer: ModuleLayer) -> list[float]:
    return [float(x.p) for x in layer.module.modules() if isinstance(x, DropoutNd) and x.p]
