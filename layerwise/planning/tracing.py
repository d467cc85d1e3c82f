"""Runs the passes of a stage, or of inference, on dummy data to get their memory profiles."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..backend import device_memory, devices, modes, oom
from ..core.errors import ConfigurationError
from ..network.context import Context, ParameterAccess
from ..network.graph import Network, trial_lengths
from ..network.layers.arranging import Flat, Reshape
from ..network.layers.module import ModuleLayer
from ..network.layers.recurrent import Recurrent
from ..network.micro_batch import MicroBatch
from ..network.noise import Noise
from ..network.objective import Objective
from ..network.parameters import Parameter
from ..network.passes import Pass
from ..network.shapes import Fixed
from .memory_profile import TRACED_STEPS, MemoryProfile
from .memory_trace import FakeParameters, MemoryTrace

_Run = Callable[[MicroBatch, FakeParameters], None]
_TRIMMED_FROM_BYTES = 2**22


@dataclass(frozen=True, kw_only=True)
class TraceSpec:
    """A description of a pass to trace.

    ``shape`` is that of a row of the input of ``whole``, which ``network`` is part of.
    ``reconstructs`` names an entry that serves as the targets. ``fetched`` parameters are copied to
    the device at each use.
    """

    whole: Network
    network: Network
    shape: Fixed
    objective: Objective | None = None
    weighted: bool = False
    reconstructs: str | None = None
    fetched: Collection[Parameter] = ()
    noise: Noise = Noise({}, {})
    half: torch.dtype | None = None

    def inference(self) -> MemoryProfile:
        """Return the memory profile of a forward pass without losses."""

        def run(batch: MicroBatch, access: ParameterAccess) -> None:
            self.network.forward(self.network.bind_inputs(batch.inputs), Context(access))

        return self._cached(run, trained=(), how="inference")

    def evaluation(self) -> MemoryProfile:
        """Return the memory profile of a forward pass and its losses."""

        def run(batch: MicroBatch, access: FakeParameters) -> None:
            self._pass(batch, access).evaluate(self.network)

        return self._cached(run, trained=(), how="evaluation")

    def training(self, segments: Sequence[Network], kind: type[Pass]) -> MemoryProfile:
        """Return the memory profile of the forward and backward passes."""

        def run(batch: MicroBatch, access: FakeParameters) -> None:
            self._pass(batch, access, kind).train(segments, 1.0, lambda: None)

        how = kind, tuple((segment.outputs, segment.recomputes) for segment in segments)
        return self._cached(run, set(self.network.params), how)

    def _cached(self, run: _Run, trained: Collection[Parameter], how: object) -> MemoryProfile:
        """Return the profile of ``run`` from a cache, which models with equal layers share.

        The cache's keys hold no reference to a model.
        """
        kept = _slot(
            how,
            *(_outline(network) for network in (self.whole, self.network)),
            *(frozenset(param.name for param in some) for some in (trained, self.fetched)),
            *(frozenset(levels.items()) for levels in (self.noise.stds, self.noise.dropouts)),
            self.objective and _without_custom_losses(self.objective),
            (self.shape, self.weighted, self.reconstructs, self.half),
        )
        if not kept:
            kept.append(self._profile(run, trained))
        return kept[0]

    def _pass(self, batch: MicroBatch, access: FakeParameters, kind: type[Pass] = Pass) -> Pass:
        assert self.objective is not None
        objective = _without_custom_losses(self.objective).under(self.noise)
        return kind(objective, batch, access, access.stats, self.noise.hook((), 0))

    def _profile(self, run: _Run, trained: Collection[Parameter]) -> MemoryProfile:
        real, shapes = self.whole.shapes(self.shape), self.whole.shapes(self._shortened())

        def record(rows: int) -> MemoryTrace:
            trace = MemoryTrace()
            access = FakeParameters(trace, trained, self.fetched, self.half)
            with modes.computing(devices.HOST, with_gradients=bool(trained)):
                access.prepare(self.network.used_params)
                with trace:
                    run(self._dummy_batch(rows, shapes), access)
            trace.close()
            if sum(trace.sizes) > _TRIMMED_FROM_BYTES:  # Or malloc would keep what they took.
                device_memory.empty_cache(devices.HOST)
            return trace

        with oom.out_of_memory_as(
            "a tensor of this net needs more memory than the host has, for a few rows or for its "
            "own weights. Narrow the widest layer."
        ):
            return MemoryProfile(record, _stretch(real, shapes))

    def _shortened(self) -> Fixed:
        """Return the input shape to trace with.

        A recurrent layer takes time for each step, so a long sequence is replaced by a short one,
        of a length at which all layers shrink about alike.
        """
        layers, (steps, *rest) = (*self.whole.layers, *self.network.layers), self.shape
        has_steps = len(rest) == 1 and any(isinstance(layer, Recurrent) for layer in layers)
        is_length_fixed = any(isinstance(layer, Flat | Reshape | ModuleLayer) for layer in layers)
        if not has_steps or is_length_fixed:
            return self.shape
        real = self.whole.shapes(self.shape)
        for length in itertools.takewhile(lambda n: n < steps, trial_lengths(TRACED_STEPS)):
            with contextlib.suppress(ConfigurationError):
                short = self.whole.shapes((length, *rest))
                if _stretch(real, short) <= 1.05 * steps / length:
                    return length, *rest
        return self.shape

    def _dummy_batch(self, rows: int, shapes: Mapping[str, Fixed]) -> MicroBatch:
        """Return a batch of zeros, with the largest targets and weights that real data can have.

        That way, a plan made without data equals the plan of the real run.
        """

        def zeros(shape: Fixed, dtype: torch.dtype = self.whole.dtype) -> Tensor:
            return torch.zeros((rows, *shape), dtype=dtype, device=devices.HOST)

        network = self.network
        inputs = {x.out: zeros(shapes[x.out], network.dtype_of(x)) for x in network.entries}
        if self.objective is None:
            return MicroBatch(list(inputs.values()))
        if self.reconstructs:
            targets, weights_shape = [inputs[self.reconstructs]], shapes[self.reconstructs]
        else:
            first, *others = self.objective.losses
            shape, is_classifier = shapes[first.output], self.objective.has_accuracy
            has_labels = is_classifier and not first.is_one_of("bce")
            targets = [zeros(shape[:-1], torch.int64) if has_labels else zeros(shape)]
            targets += [zeros(shapes[loss.output]) for loss in others]
            weights_shape = shape[:-1] if is_classifier or first.is_one_of("xe") else shape
        weights = zeros(weights_shape) if self.weighted else None
        return MicroBatch(list(inputs.values()), targets, weights)


@lru_cache(maxsize=128)
def _slot(*key: Any) -> list[MemoryProfile]:
    """Return the cache entry for ``key``: a list that is empty, or holds the profile."""
    return []


def _outline(network: Network) -> object:
    """Return a cache key that describes the network without keeping it alive."""
    layers = tuple(
        (x.spec, x.inputs, x.output_shape, weakref.ref(x) if isinstance(x, ModuleLayer) else None)
        for x in network.layers
    )
    return layers, network.outputs, network.dtype


def _stretch(real: Mapping[str, Fixed], short: Mapping[str, Fixed]) -> float:
    """Return the largest ratio of a real output's size to its traced size."""
    return max(math.prod(real[name]) / math.prod(short[name]) for name in real)


def _without_custom_losses(objective: Objective) -> Objective:
    """Replace callable losses, which may reject dummy values or hold tensors on their device."""
    losses = (replace(x, function=_dummy_loss) if x.is_custom else x for x in objective.losses)
    return replace(objective, losses=tuple(losses))


def _dummy_loss(output: Tensor, targets: Tensor) -> Tensor:
    """Imitate a callable loss: hold up to six tensors of the output's size, and keep three."""
    return (output.tanh() * output.cos() + output.sin()).tanh()
