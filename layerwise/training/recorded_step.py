"""Records a small net's step on the CPU, where Python and autograd would take most of its time."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from ..backend import devices, modes
from ..backend.replay import Recording
from ..core import seeds
from ..core.units import printable
from ..network.micro_batch import MicroBatch
from ..network.parameters import Parameter
from ..network.stats import Stats
from ..optim.kernels.base import Scalars
from ..planning.footprint import MAX_RECORDINGS
from .step import Step

logger = logging.getLogger("layerwise")

# Recording takes as long as about twenty steps, so a shape is recorded only once it is frequent.
RECORDED_FROM_BATCHES = 16


class RecordedStep:
    """A ``Step`` that replays a recording, for whole batches with the shapes of ``like``."""

    def __init__(self, step: Step, like: MicroBatch) -> None:
        self.step, self._stats = step, Stats()
        inputs, targets = ([torch.zeros_like(x) for x in part] for part in like[:2])
        weights = None if like.weights is None else torch.zeros_like(like.weights)
        self._inputs = _tensors(batch := MicroBatch(inputs, targets, weights))
        self._gradients = Recording()
        self._apply: Recording | None = None
        with self._gradients.capturing():
            _run(step, batch, self._stats, (), 1.0)

    def gradients(self, batch: MicroBatch, key: seeds.Key, scale: float) -> Stats:
        """Replay ``Step.backward`` and then ``Step.measure``."""
        for kept, given in zip(self._inputs, _tensors(batch), strict=True):
            kept.copy_(given)
        self._gradients.replay({"key": key, "scale": scale})
        return self._stats.copy()

    def apply(self, scalars: Mapping[Parameter, Scalars]) -> None:
        """Replay ``Step.apply``, or record it at the first call."""
        if self._apply:
            self._apply.replay(scalars)
        elif all(kernel.is_native for _, kernel in self.step.groups):
            with (recording := Recording()).capturing():
                self.step.apply(scalars)
            self._apply = recording
        else:  # A recording of the eager kernel would keep this update's scalars for ever.
            self.step.apply(scalars)

    def equals(self, direct: Step, batch: MicroBatch, key: seeds.Key, scale: float) -> bool:
        """Return whether a replay gives exactly the same results as the ``direct`` step.

        The recording was made on zeros, so this finds any value that it wrongly holds constant.
        """
        if not self._gradients.is_complete:
            return False
        _run(direct, batch, stats := Stats(), key, scale)
        expected = [tensor.clone() for tensor in _contents(direct)]
        direct.clear()
        is_same = self.gradients(batch, key, scale).read() == stats.read()
        return is_same and all(map(torch.equal, _contents(self.step), expected))


def _tensors(batch: MicroBatch) -> list[Tensor]:
    return [*batch.inputs, *batch.targets, *([] if batch.weights is None else [batch.weights])]


def _run(step: Step, batch: MicroBatch, stats: Stats, key: seeds.Key, scale: float) -> None:
    with modes.computing(devices.HOST, with_gradients=True):
        step.backward(batch, stats, key, scale)
    with modes.computing(devices.HOST, with_gradients=False):
        step.measure(stats, 1.0)


def _contents(step: Step) -> list[Tensor]:
    return [tensor for gradient in step.gradients.values() for tensor in gradient.bounds()]


class RecordedSteps:
    """A cache of recorded steps, for the first shapes of a batch that come up often."""

    def __init__(self) -> None:
        self._seen = Counter[Hashable]()
        self._steps: dict[Hashable, RecordedStep | None] = {}

    def find(
        self, batch: MicroBatch, key: seeds.Key, scale: float, new_step: Callable[[], Step]
    ) -> RecordedStep | None:
        """Return the recorded step for this batch. It is recorded once its shapes are frequent."""
        shapes = tuple([tensor.shape for tensor in _tensors(batch)])
        if shapes not in self._steps and len(self._steps) < MAX_RECORDINGS:
            self._seen[shapes] += 1
            if self._seen[shapes] >= RECORDED_FROM_BATCHES:
                self._steps[shapes] = _record(batch, key, scale, new_step)
        return self._steps.get(shapes)


def _record(
    batch: MicroBatch, key: seeds.Key, scale: float, new_step: Callable[[], Step]
) -> RecordedStep | None:
    try:
        recorded = RecordedStep(new_step(), batch)
        if recorded.equals(new_step(), batch, key, scale):
            logger.debug("recorded the step for batches of %d rows", len(batch.inputs[0]))
            return recorded
        cause = "a replay gave other bits"
    except (RuntimeError, TypeError) as error:  # A real fault recurs in the direct step.
        cause = str(error)
    logger.debug("the step is not replayed: %s", printable(cause))
    return None
