"""The rows of ``model.history``: one for each epoch."""

from typing import Any

from ..algorithms.stage import Stage
from ..checkpoint.progress import StageProgress
from ..planning.job import Job


def epoch_row(
    job: Job, stage: Stage, call: int, progress: StageProgress, peak_bytes: int
) -> dict[str, Any]:
    """Return the row for the epoch that has just ended."""
    return {
        "call": call,
        "algo": job.algo,
        "stage": stage.number,
        "epoch": progress.epochs + 1,
        "layer": stage.layer,
        "updates": progress.updates,
        "train": progress.sums.means(stage.objective.has_accuracy),
        **validation_columns(job, progress),
        "before": None if progress.epochs else dict(progress.validations.first),
        "learning_rate": stage.rate_of_layer(stage.layer) * progress.rate_factor,
        "batch_size": job.batches(stage).rows,
        "seconds": progress.seconds,
        "peak_bytes": peak_bytes,
    }


def validation_columns(job: Job, progress: StageProgress) -> dict[str, object]:
    """Return a row's validation columns. A loss on the training rows is never reported there."""
    return progress.validation_columns() if job.is_validated else {"valid": None, "best": False}
