"""Finds out whether a caller's loss couples rows, in which case no plan may split a batch."""

import torch

from .. import devices, seeds
from ..network.losses import Loss
from ..network.shapes import Fixed
from ..network.state import ModelState
from .stages import Stage


def coupling_loss(model: ModelState, stage: Stage, input_shape: Fixed) -> str | None:
    """Return the name of a callable loss that couples rows, found by trying it on dummy ones."""
    for loss in stage.objective.losses:
        if loss.is_custom and _couples_rows(model, loss, input_shape):
            return loss.name
    return None


def _couples_rows(model: ModelState, loss: Loss, input_shape: Fixed) -> bool:
    shape = model.network.shapes(input_shape)[loss.output]
    values = seeds.generator("probe").uniform(0.1, 0.9, (2, 8, *shape))
    values[1] = values[1].round()  # 0 and 1 are targets that most losses accept.
    output, targets = torch.from_numpy(values).to(model.dtype).to(model.device)
    if model.is_classifier:
        output, targets = output.softmax(dim=-1), targets.argmax(dim=-1)
    try:
        with devices.computing(model.device, with_gradients=False):
            return loss.couples_rows(output, targets)
    except Exception:  # It may reject dummy values and still be right for the real ones.
        return False
