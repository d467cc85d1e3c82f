"""Moves a model's weights to where an inference plan wants them, and remembers the plan."""

from typing import cast

from ..backend import device_memory
from ..network.shapes import Fixed
from ..network.state import ModelState
from ..planning.inference import InferencePlan, plan_inference
from ..storage.store import Place, move_all

_MAX_CACHED_PLANS = 256


def settle(model: ModelState, plan: InferencePlan) -> None:
    """Move the model's parameters to their places."""
    params = model.network.used_params
    move_all(((param, plan.place_of(param, model)) for param in params), model.device)


def settled_plan(model: ModelState, shape: Fixed, start: int) -> InferencePlan:
    """Return a plan, after moving the weights to where it wants them.

    The plan is cached for as long as the model's settings are the same and its room lasts.
    """
    settings = model.device, model.memory_budget, model.scratch_dir, model.network, model.losses
    plans = model.inference_plans
    earlier, plan = plans.get((shape, start), (None, None))
    if earlier == settings and not model.running_stage and _is_still_good(model, plan):
        return cast(InferencePlan, plan)
    plan = plan_inference(model, shape=shape, start=start)
    settle(model, plan)
    if not model.running_stage:
        if len(plans) >= _MAX_CACHED_PLANS:
            plans.clear()
        plans[shape, start] = settings, plan
    return plan


def _is_still_good(model: ModelState, plan: InferencePlan) -> bool:
    """Return whether a cached plan can be reused.

    A plan that offloads without a budget was forced to by other programs. It is made again, since
    they may have freed their memory.
    """
    if plan.matrices != Place(model.device) and not model.memory_budget:
        return False
    if any(param.place != plan.place_of(param, model) for param in model.network.used_params):
        return False
    return plan.is_slight(model) or plan.working_bytes <= device_memory.free_bytes(model.device)
