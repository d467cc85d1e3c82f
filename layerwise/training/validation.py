"""Validates a stage, keeps its best weights, and counts the validations that bring no gain."""

import contextlib
import logging
import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial

from ..backend import modes
from ..checkpoint.progress import StageProgress
from ..core.errors import DivergenceError
from ..data.examples import Examples
from ..data.streams import Data
from ..distributed.gradients import all_reduce_sums
from ..network.calibration import Calibration, stamp
from ..network.context import Hook, identity_hook
from ..network.evaluation import evaluate, require_weight, rows_at_fault
from ..network.residuals import Residuals
from ..network.stats import MetricSums
from ..planning.job import Job
from . import diagnostics
from .events import Event
from .metrics import Metrics
from .peers import Peers
from .retrying import Retrier
from .stage_data import StageData
from .workspace import Workspace

logger = logging.getLogger("layerwise")


class Validator:
    """Evaluates one stage's network, without noise and without updates."""

    def __init__(
        self,
        job: Job,
        workspace: Workspace,
        progress: StageProgress,
        retrier: Retrier,
        peers: Peers | None,
    ) -> None:
        self._job, self._workspace, self._stage = job, workspace, workspace.stage
        self._progress, self._retrier, self._peers = progress, retrier, peers
        self._batches = job.batches(workspace.stage)
        self._has_warned_of_dead_units = False

    def validate(self, data: StageData) -> Iterator[Event]:
        """Evaluate the validation data, and keep the weights if they are the best so far.

        It changes the progress only at its end, so a run that stops midway just repeats it.
        """
        job, stage, progress = self._job, self._stage, self._progress
        dead_units = diagnostics.DeadUnits(self._workspace.network)
        metrics = Metrics(job.model, stage.metrics, dead_units) if stage.metrics else None
        sums = yield from self.evaluate(data, metrics or dead_units, self._batches.valid_limit)
        dead_units.share(job.group)
        result = sums.means(stage.objective.has_accuracy)
        if not math.isfinite(result["loss"]):
            raise self.roll_back(f"after update {progress.updates}: the validation loss", data.data)
        if metrics:
            self._retrier.is_unchanged = True  # The run can be saved if the caller's metric raises.
            result = job.group.from_main("the metrics", result | metrics.scores())
            self._retrier.is_unchanged = False
        progress.validations.record(result, progress.batches, stage.select_by)
        if progress.is_at_best:
            self._workspace.keep_as_best(has_updated=progress.updates > 0)
        if progress.updates and not self._has_warned_of_dead_units:
            self._has_warned_of_dead_units = dead_units.warn(job, stage, self._batches.valid_rows)

    def calibration(self, data: StageData) -> Calibration | None:
        """Return a regressor's errors under the stage's result, unless those rows have trained.

        The result is in place by now, so the run cannot be saved in the middle of this pass.
        """
        job, stage, workspace, model = self._job, self._stage, self._workspace, self._job.model
        is_possible = model.has_intervals and job.is_validated and stage.algorithm.uses_targets
        if not is_possible or model.seen.has_trained_on_validation:
            return None
        network, found = stage.algorithm.validated(stage, workspace.network), []

        def gather() -> None:
            hook, loader = Residuals(model), replace(data.loader(), shard=None)
            loaded = loader.for_evaluation(data.data, self._batches.valid_limit)
            batches, access = map(data.prepare, hook.watching(loaded)), workspace.eval_access()
            sums, objective = MetricSums(), workspace.objective
            with contextlib.closing(loaded):
                for _ in evaluate(sums, batches, network, objective, access, model.device, hook):
                    workspace.trim_heap_if_past_limit()
            found.append(hook.sorted_scores())

        list(self._retrier.run(gather, can_save=False))
        return Calibration(found[0], stamp(model.weights))

    def count_against_patience(self) -> None:
        """Count the latest validation as a gain or a miss, and halve the rate on a plateau."""
        stage, options, seen = self._stage, self._stage.options, self._progress.validations
        seen.count_against_patience(options.stopping.min_improvement, stage.select_by)
        is_stalled = seen.misses and not seen.misses % options.optimizer.plateau_patience
        if is_stalled and options.optimizer.schedule == "plateau":
            seen.halvings += 1
            logger.info("%s: the rate is now %g of the first", stage, 0.5**seen.halvings)

    def roll_back(self, where: str, data: Data | None = None) -> DivergenceError:
        """After a divergence, put back the best weights if there are any, and return the error.

        ``data`` is what the loss came from, by default the training data.
        """
        keeps_best = self._stage.options.stopping.keep_best
        has_best = keeps_best and self._progress.validations.best_at is not None
        if has_best:
            self._workspace.exchange_with_result()
        culprit = None
        with contextlib.suppress(Exception):  # The search must not hide the error that it explains.
            culprit = self._find_culprit(self._job.train if data is None else data)
        return diagnostics.divergence(self._job, self._stage, where, has_best, culprit)

    def _find_culprit(self, data: Data) -> str | None:
        """Name the first row whose loss is not finite, though the weights serve the other rows."""
        workspace, rows = self._workspace, StageData(self._job, self._workspace, None, data)
        network = self._stage.algorithm.validated(self._stage, workspace.network)
        access, source, done = workspace.eval_access(), data.first.x.source, 0
        with contextlib.closing(rows.loader().for_evaluation(data)) as batches:
            for batch in batches:
                with modes.computing(workspace.model.device, with_gradients=False):
                    found = rows_at_fault(rows.prepare(batch), network, workspace.objective, access)
                # If every row is at fault, the loss or the weights are, and not the data.
                if found is None or len(found) == len(batch.inputs[0]) > 2:
                    return None
                if found and not isinstance(data, Examples):  # A stream's rows have no numbers.
                    return f"row {done + found[0]} of one pass over the {source.name}"
                if found and batch.rows is not None:
                    return f"row {source.stored_rows(batch.rows)[found[0]]} of the {source.name}"
                done += len(batch.inputs[0])
        return None

    def evaluate(
        self, data: StageData, hook: Hook = identity_hook, count: int | None = None
    ) -> Generator[Event, None, MetricSums]:
        """Sum the losses over ``count`` rows of the data, or over all, across the processes."""
        if self._peers:
            self._peers.broadcast_weights()
        sums: MetricSums = yield from self._retrier.run(partial(self._own_sums, data, hook, count))
        if not isinstance(hook, Metrics):
            sums = all_reduce_sums(self._job.group, sums)
        require_weight(sums)
        return sums

    def _own_sums(
        self, data: StageData, hook: Hook, count: int | None
    ) -> Generator[Event, None, MetricSums]:
        """Sum the losses over this process's rows."""
        stage, workspace = self._stage, self._workspace
        metrics, loader = hook if isinstance(hook, Metrics) else None, data.loader()
        if metrics:  # A metric needs all rows in one place, so every process takes them all.
            loader = replace(loader, shard=None, with_given_targets=True)
        loaded = loader.for_evaluation(data.data, count)
        batches = map(data.prepare, metrics.watching(loaded) if metrics else loaded)
        sums, network = MetricSums(), stage.algorithm.validated(stage, workspace.network)
        access = workspace.eval_access(averaged=self._progress.updates > 0)
        device = workspace.model.device
        with contextlib.closing(loaded):
            for _ in evaluate(sums, batches, network, workspace.objective, access, device, hook):
                workspace.trim_heap_if_past_limit()
                yield Event.PAUSE
        assert workspace.step
        sums.penalty += workspace.step.updater.penalty() * sums.weight
        return sums
