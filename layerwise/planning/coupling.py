"""Tries a caller's loss on dummy rows, to see how it behaves."""

import math
from functools import partial

import torch
from torch import Tensor

from ..algorithms.stage import Stage
from ..backend import modes
from ..core import seeds
from ..network.losses import Loss
from ..network.modules.probing import draws
from ..network.shapes import Fixed
from ..network.state import ModelState


def coupling_loss(model: ModelState, stage: Stage, input_shape: Fixed) -> str | None:
    """Return the name of a loss that couples rows. A callable is tried on dummy ones."""
    for loss in stage.objective.losses:
        if loss.is_one_of("mmd") or (loss.is_custom and _couples_rows(model, loss, input_shape)):
            return loss.name
    return None


def has_random_loss(model: ModelState, stage: Stage, input_shape: Fixed) -> bool:
    """Return whether a callable loss draws from a global generator."""
    custom = (loss for loss in stage.objective.losses if loss.is_custom)
    return any(draws(partial(_couples_rows, model, x, input_shape), model.device) for x in custom)


def has_slope_at_zero(model: ModelState, input_shape: Fixed) -> bool:
    """Return whether an output layer that starts at zero would get a gradient.

    Some losses give it none, such as a ratio of energies or a distance between magnitudes.
    """
    last = model.network.layers[-1]
    losses = [loss for loss in model.losses if loss.output in last.output_names]
    if last.spec.activation != "linear" or not all(loss.function for loss in losses):
        return True
    sizes = []
    for loss in losses:
        output, targets = _dummy_rows(model, loss, input_shape)
        with modes.computing(model.device, with_gradients=True):
            if (slopes := loss.slopes(torch.zeros_like(output), targets)) is None:
                return True
        sizes.append(float(slopes.abs().max()))
    return not losses or 0 < sum(sizes) < math.inf


def _dummy_rows(model: ModelState, loss: Loss, input_shape: Fixed) -> tuple[Tensor, Tensor]:
    shape = model.network.shapes(input_shape)[loss.output]
    values = seeds.generator("probe").uniform(0.1, 0.9, (2, 8, *shape))
    values[1] = values[1].round()  # 0 and 1 are targets that most losses accept.
    output, targets = torch.from_numpy(values).to(model.dtype).to(model.device)
    if model.has_labels:
        return output.softmax(dim=-1), targets.argmax(dim=-1)
    return output, targets


def _couples_rows(model: ModelState, loss: Loss, input_shape: Fixed) -> bool:
    output, targets = _dummy_rows(model, loss, input_shape)
    try:
        with modes.computing(model.device, with_gradients=False):
            return loss.couples_rows(output, targets)
    except Exception:  # It may reject dummy values and still be right for the real ones.
        return False
