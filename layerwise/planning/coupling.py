"""Tries a caller's loss on dummy rows, to see whether it couples them or draws random numbers."""

from functools import partial

import torch

from .. import devices, seeds
from ..network.losses import Loss
from ..network.modules.probing import draws
from ..network.shapes import Fixed
from ..network.state import ModelState
from .stages import Stage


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


def _couples_rows(model: ModelState, loss: Loss, input_shape: Fixed) -> bool:
    shape = model.network.shapes(input_shape)[loss.output]
    values = seeds.generator("probe").uniform(0.1, 0.9, (2, 8, *shape))
    values[1] = values[1].round()  # 0 and 1 are targets that most losses accept.
    output, targets = torch.from_numpy(values).to(model.dtype).to(model.device)
    if model.has_labels:
        output, targets = output.softmax(dim=-1), targets.argmax(dim=-1)
    try:
        with devices.computing(model.device, with_gradients=False):
            return loss.couples_rows(output, targets)
    except Exception:  # It may reject dummy values and still be right for the real ones.
        return False
