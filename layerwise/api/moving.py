"""Moves a model to another device or budget, and loads other weights into it."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

from ..backend import device_memory, devices
from ..checkpoint import transfer
from ..checkpoint.opening import PathOrFile, open_saved
from ..inference.settling import settle
from ..network.state import INPUT, OUTPUT, ModelState
from ..options import checks
from ..planning.inference import InferencePlan, plan_inference
from ..training import calls


def memory_defaults(memory_budget: object, scratch_dir: object) -> dict[str, Any]:
    """Return the two arguments by name, checked."""
    size, folder = checks.optional(checks.size_in_bytes), checks.optional(checks.folder)
    return {
        "memory_budget": checks.checked("memory_budget", memory_budget, size),
        "scratch_dir": checks.checked("scratch_dir", scratch_dir, folder),
    }


def move(
    model: ModelState,
    device: Any,
    memory_budget: object,
    scratch_dir: object = None,
    draft: ModelState | None = None,
) -> InferencePlan:
    """Move the model, with the widths of any ``draft``. Change nothing if it would not fit."""
    previous = model.device
    changes = {k: v for k, v in memory_defaults(memory_budget, scratch_dir).items() if v}
    changes["device"] = devices.resolve(device or previous, model.dtype)
    calls.close_open_run(model)
    with model.turn:
        plan = plan_inference(replace(draft or model, **changes))
        model.adopt(draft or model)
        vars(model).update(changes)
        if any(param.place for param in model.network.used_params):
            settle(model, plan)
    device_memory.empty_cache(previous)
    return plan


def load_into(
    model: ModelState,
    source: PathOrFile | ModelState,
    device: Any,
    memory_budget: object,
    scratch_dir: object,
    best: bool,
    strict: bool,
    theanets_version: str | None,
) -> None:
    """Fill the model from a file or from another model, as ``Model.load`` describes."""
    with contextlib.ExitStack() as stack:
        if isinstance(source, ModelState):
            source.require_no_deferred_pretraining()
        else:  # The file is opened first, because closing an open run may save over it.
            opened = open_saved(source, or_theanets=True, theanets_version=theanets_version)
            saved = stack.enter_context(opened)
            if best:
                saved.prefer_best_weights()
            source = saved.model
        draft = model.draft()
        transfer.with_widths_of(source, draft, {INPUT, OUTPUT} if strict else {INPUT})
        if strict:
            saved.require_same_layers(draft)
            saved.require_same_modules(draft)
        layers = [] if strict else transfer.fitting_layers(source, draft)
        plan = move(model, device, memory_budget, scratch_dir, draft)
        place = partial(plan.place_of, model=model)
        if strict:
            saved.load_into(model, place)
            model.defer_pretraining(None)
        else:
            transfer.take(source, model, layers, place)
