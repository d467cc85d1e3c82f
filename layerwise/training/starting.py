"""Plans a fresh or a resumed run, and brings the draft of the model to where training starts."""

import logging
from collections.abc import Callable
from functools import partial

from ..checkpoint.contents import Saved
from ..checkpoint.progress import Progress
from ..core.errors import warn
from ..core.serialization import from_plain, to_plain
from ..data import statistics
from ..data.examples import Examples
from ..data.fitting import scaling
from ..data.fitting.fit import fit_scaling
from ..data.loading.slabs import Slabs
from ..distributed import broadcast
from ..network.parameters import Parameter
from ..planning import planner
from ..planning.inference import plan_inference
from ..planning.job import Job
from ..planning.plan import Plan
from ..storage.store import Place
from . import diagnostics

logger = logging.getLogger("layerwise")


def new_progress(job: Job) -> Progress:
    """Return the progress of a run that has not begun."""
    calls = (row.get("call") for row in job.model.history)  # The caller may have added rows.
    call = 1 + max((call for call in calls if isinstance(call, int)), default=0)
    slabs = Slabs.of(job.train.sources) if isinstance(job.train, Examples) else None
    # One process may keep in a file what another has in memory, but all need the same order.
    call, plain = job.group.from_main("the order of rows", [call, to_plain(slabs)])
    return Progress(call, [], slabs=plain and from_plain(Slabs, plain))


def plan_rest(job: Job, progress: Progress) -> Plan:
    """Plan the stages that are left, and note in ``progress`` what a resumed run must keep."""
    if progress.is_complete(job.stages[progress.stage].options.stopping):
        return Plan(())
    plan = planner.plan_job(job, progress.stage, progress.choices, progress.sharding)
    progress.choices[progress.stage :] = plan.choices
    progress.sharding = planner.plan_sharding(job, progress.choices, progress.sharding)
    return plan


def start_fresh(job: Job, progress: Progress, plan: Plan) -> None:
    """Learn the data's scale, and give all processes the same model."""
    draft, first_stage, last_stage = job.model, job.stages[0], job.stages[-1]
    output = draft.network.layers[-1]
    if first_stage.algorithm.uses_targets:
        diagnostics.warn_if_losses_do_not_fit(draft)
    if progress.slabs and first_stage.options.batching.shuffle:
        diagnostics.warn_of_tall_chunks(job.train.first, progress.slabs)
    broadcast.broadcast_weights(job.group, draft, _places(job, plan))
    # Every process has to read a stream, or they would be at different places in it.
    if job.group.is_main or not isinstance(job.train, Examples):
        fit_scaling(
            draft,
            job.train,
            may_auto_scale=bool(job.options.chooser),
            keeps_inputs=any(stage.unit_range_error for stage in job.stages),
            trains_output=not set(last_stage.networks(draft)[1].params).isdisjoint(output.params),
        )
    broadcast.broadcast_preprocessor(job.group, draft)
    if not draft.scales_inputs:
        statistics.warn_if_badly_scaled(job.train.first)
    if not last_stage.starts_at_zero and draft.has_starting_weights([output]):
        output.start_away_from_zero()
    draft.is_output_pending = not (first_stage.algorithm.uses_targets and first_stage.is_last)


def start_from_saved(job: Job, progress: Progress, plan: Plan, saved: Saved | None) -> None:
    """Load the saved model, which only the main process has, and share it with the others."""
    draft, stage = job.model, job.stages[progress.stage]
    place: Callable[[Parameter], Place]
    if plan.stages:
        place = _places(job, plan)
    else:
        place = partial(plan_inference(draft, stage.options.memory).place_of, model=draft)
    if saved:
        saved.load_into(draft, place)
    broadcast.broadcast_history(job.group, draft)
    broadcast.broadcast_preprocessor(job.group, draft)
    broadcast.broadcast_weights(job.group, draft, place)
    if not plan.stages:
        logger.info("the saved run had finished; its result is loaded")
        return
    logger.info("resuming in %s", stage)
    for note in saved.run.notes if saved and saved.run else ():
        warn(note)


def measure_data(job: Job, progress: Progress) -> None:
    """Measure ``mean_weight`` and ``gradient_factor``, unless a saved run has them already."""
    if progress.gradient_factor is None:
        weight = progress.mean_weight or mean_weight(job)
        own = [weight, scaling.gradient_factor(job.model, job.train.first)]
        progress.mean_weight, progress.gradient_factor = job.group.from_main("the scales", own)


def mean_weight(job: Job) -> float | None:
    return statistics.mean_weight(job.train, job.stages[0].options.batching.train_batches)


def _places(job: Job, plan: Plan) -> Callable[[Parameter], Place]:
    """Return where the plan's first stage wants each parameter."""
    first = plan.planned[0]
    trained = set(job.stages[first.number - 1].networks(job.model)[1].active_params)
    return lambda param: first.place_of(param, param in trained)
