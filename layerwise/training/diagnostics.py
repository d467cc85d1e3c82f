"""The warnings and errors of a run that does not learn as it should."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..algorithms.stage import Stage
from ..checkpoint.progress import StageProgress
from ..core.errors import DataError, DivergenceError, warn
from ..core.units import format_bytes
from ..data import statistics
from ..data.examples import Examples
from ..data.loading.order import BatchSchedule
from ..data.loading.slabs import Slabs
from ..distributed.group import ProcessGroup
from ..network.graph import Network
from ..network.losses import needed_for
from ..network.state import ModelState
from ..planning import policy
from ..planning.job import Job
from ..planning.placement import StagePlan

logger = logging.getLogger("layerwise")

# A healthy relu unit gives 0 on half of the rows, so it takes this many to call a unit dead.
_ROWS_TO_JUDGE = 16
_FP16_ADVICE = "fp16 holds no value above 65,504: try precision='bf16'."


class DeadUnits:
    """A hook that notes which relu units ever fire during one validation."""

    def __init__(self, network: Network) -> None:
        self._fired: dict[str, NDArray[np.bool_]] = {
            layer.out: np.zeros(layer.size, bool)
            for layer in network.hidden
            if layer.spec.activation == "relu" and ":" not in layer.name
        }

    def __call__(self, name: str, value: Tensor) -> Tensor:
        if name in self._fired:
            self._fired[name] |= value.detach().flatten(end_dim=-2).amax(dim=0).cpu().numpy() > 0
        return value

    def share(self, group: ProcessGroup) -> None:
        """Count a unit as alive if it has fired in any process."""
        if group.is_single_process:
            return
        own = [np.packbits(fired).tobytes().hex() for fired in self._fired.values()]
        for theirs in group.all_gather("the count of dead units", own):
            for fired, packed in zip(self._fired.values(), theirs, strict=True):
                bits = np.frombuffer(bytes.fromhex(packed), np.uint8)
                fired |= np.unpackbits(bits, count=len(fired)).view(bool)

    def warn(self, job: Job, stage: Stage, rows: int) -> bool:
        """Warn of layers in which most units are dead, and say whether there were any."""
        shares = {name: 1 - float(fired.mean()) for name, fired in self._fired.items()}
        dead = [
            f"{share:.0%} of {name.removesuffix(':out')}"
            for name, share in shares.items()
            if share > 0.5 and rows >= _ROWS_TO_JUDGE
        ]
        if dead:
            warn(
                f"{stage}: most units are dead ({', '.join(dead)}): they give 0 for every row that "
                f"was checked.{_causes(job, stage)}"
            )
        return bool(dead)


def warn_if_no_better(job: Job, stage: Stage, progress: StageProgress) -> None:
    """Warn if a stage has not lowered its validation loss, or without one its training loss."""
    seen, name, keeps_best = progress.validations, stage.select_by, stage.options.stopping.keep_best
    if not seen.is_no_better(name, keeps_best) or seen.first_loss == 0:
        return
    first = seen.first_loss if name == "loss" else -seen.first_loss
    outcome = ", so it keeps its starting weights" if keeps_best else ""
    rows_used = "validation" if job.is_validated else "training"
    found = (
        f"{stage} ended no better than its start ({rows_used} {name} {first:.4g}, "
        f"then {seen.latest[name]:.4g}){outcome}."
    )
    rows = [row for row in job.model.history[-progress.epochs :] if "train" in row]
    has_learned = len(rows) > 1 and rows[-1]["train"]["loss"] < 0.99 * rows[0]["train"]["loss"]
    # A lack of progress is less alarming if the model was trained before, or will be finetuned.
    is_only_call = len(job.model.history) <= progress.epochs and job.options.chooser != "pretrain"
    is_chosen = job.options.chooser and "learning_rate" not in job.options.given
    if is_chosen and not is_only_call:
        logger.info("%s", found)
        return
    if causes := _causes(job, stage):
        found += causes
    elif has_learned and job.is_validated and name == "loss":
        found += " Its training loss did fall, so what it learned does not hold for other rows."
    if name not in ("loss", "acc"):
        found += " For select_by, higher is better: negate an error."
    if stage.options.learning.trainable:
        found += " A new output layer is zero, and passes nothing on until it is trainable."
    warn(found)


def warn_of_smaller_plan(stage: Stage, plan: StagePlan) -> None:
    layout = plan.layout
    warn(
        f"{stage} ran out of memory on {plan.resources.device}. No update is lost: it goes on in "
        f"{format_bytes(plan.peak_bytes)}, with {layout.choices.micro_batch} rows at a time, state "
        f"on {layout.placement.state} and weights on {layout.placement.weights}."
    )


def explain_empty_epoch(stage: Stage, progress: StageProgress, batches: BatchSchedule) -> None:
    """Warn or raise after an epoch without an update, unless the next may bring other rows."""
    if progress.loss_scale and progress.loss_scale.skips_in_a_row:
        warn(f"{stage}: every batch of an epoch overflowed and was skipped. {_FP16_ADVICE}")
    elif not (stage.options.batching.train_batches or batches.train.is_streamed):
        raise DataError("every weight in the training data is 0, so there is nothing to learn.")


def divergence(
    job: Job, stage: Stage, where: str, has_best: bool, culprit: str | None
) -> DivergenceError:
    """Return the error for a loss or gradient that is not finite, perhaps for just one row."""
    kept = "its last finite weights"
    if has_best:
        kept = "the stage's best weights, as load(path, best=True) has from a progress file"
    if culprit:
        return DivergenceError(
            f"{stage} stopped {where} overflowed or is NaN. The cause is {culprit}: with its "
            "targets, the loss has no finite value or slope, as when it divides by a target of 0. "
            f"Mend or drop such rows, or make the loss finite there. The model has {kept}."
        )
    advice = _causes(job, stage) or " Check the data and the loss for extreme values."
    if not stage.options.clipping.max_global_norm:
        advice += " max_global_norm limits the steps."
    if stage.options.amp.precision == "fp16":
        advice += f" {_FP16_ADVICE}"
    return DivergenceError(
        f"{stage} diverged {where} overflowed or is NaN. The model has {kept}.{advice}"
    )


def _causes(job: Job, stage: Stage) -> str:
    """Return a sentence for each usual cause of failing to learn that holds in this run."""
    model, options, causes = job.model, stage.options.optimizer, ""
    is_given = not job.options.chooser or "learning_rate" in job.options.given
    for layer in (x for x in model.network.layers if x.params and is_given):
        rate = stage.rate_of_layer(layer.name)
        usual = policy.usual_step(layer, stage.options.rule) * (1 - options.momentum)
        if not causes and (rate > 3 * usual or rate < usual / 100):
            momentum = f" with momentum={options.momentum:g}" if options.momentum else ""
            causes = (
                f" learning_rate={rate:g}{momentum} is {'high' if rate > usual else 'low'} for "
                f"{layer.name}: try {usual:.1g}, or let finetune choose it."
            )
    first = job.train.first
    unscaled: dict[str, Any] = {} if model.scales_inputs else {"inputs": first.x}
    if first.targets and not (model.preprocessor.target_scale or model.is_classifier):
        unscaled["targets"] = first.targets[0]
    for name, field in unscaled.items():
        if size := statistics.bad_size(first, field):
            other = "" if model.always_scales else ", or build the model with standardize=True"
            causes += f" The {name} are around {size:.3g}, and not near 1: scale them{other}."
    return causes


def warn_if_losses_do_not_fit(model: ModelState) -> None:
    """Warn of a loss that does not suit its output's activation, and of layers without a loss."""
    network = model.network
    for loss in model.losses:
        activation = network.by_output[loss.output].spec.activation
        if loss.is_one_of("xe") and not activation.endswith("softmax"):
            warn(
                f"the loss 'xe' needs outputs that sum to 1, but {loss.output} is {activation}, "
                "which can lower it by raising them all. Use softmax, or another loss."
            )
        elif loss.is_one_of("xe") and not network.by_output[loss.output].is_activated_last:
            warn(
                f"the loss 'xe' needs outputs that sum to 1, but {loss.output} has its softmax "
                "inside a gated cell. Put a dense layer on top."
            )
        if loss.is_one_of("kl") and activation in ("linear", "tanh"):
            warn(
                f"the loss 'kl' needs outputs above 0, but {loss.output} is {activation}. Use "
                "softmax, softplus or logistic."
            )
    used = set(needed_for(model.losses, network).layers)
    if idle := [layer.name for layer in network.layers if layer.params and layer not in used]:
        warn(f"no loss depends on {', '.join(idle)}, which will not be trained. Check the inputs.")


def warn_of_tall_chunks(data: Examples, slabs: Slabs) -> None:
    """Warn if shuffling will read each chunk of a file several times."""
    reader = data.x.source.reader
    if (reads := min(slabs.windows, reader.chunk_rows // slabs.rows)) > 2:
        warn(
            f"the {data.x.source.name} are stored in chunks of {reader.chunk_rows:,} rows, so an "
            f"epoch reads each about {reads} times. Store them in chunks of a few whole rows."
        )


def warn_of_untrained_layers(job: Job, closed_in: Stage) -> None:
    """Warn of the layers that a run never reached because it was closed early."""
    if closed_in.is_last:
        return
    done, planned = (
        {param for stage in some for param in stage.networks(job.model)[1].params}
        for some in (job.stages[: closed_in.number], job.stages)
    )
    left = planned - done
    names = ", ".join(x.name for x in job.model.network.layers if left.intersection(x.params))
    warn(f"training was closed in {closed_in}, so this run never trained {names}.")
