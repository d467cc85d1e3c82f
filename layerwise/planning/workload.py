"""What a stage has to do, whatever its layout: its layers, its data and its memory profiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from ..algorithms.stage import Stage
from ..backend import devices, modes
from ..data.loading.order import BatchSchedule
from ..distributed.balancing import Shard
from ..distributed.group import ProcessGroup
from ..network.graph import Network
from ..network.parameters import Parameter, bytes_of
from ..network.shapes import Fixed
from ..network.state import ModelState
from ..optim.formula import Formula
from ..optim.kernels.base import Kernel
from ..optim.state import state_bytes
from .memory_profile import MemoryProfile
from .tracing import TraceSpec


@dataclass(frozen=True)
class Workload:
    """A stage, and the size of its data.

    ``shares_data`` says that it validates on its training data. ``ratios`` are the processes'
    shares of a batch. While they are unknown, a process must plan for the whole batch.
    ``earlier_code_bytes`` is the most code that the CPU's kernels generate in earlier stages.
    ``reserved_bytes`` is room for the stages that reuse its plan.
    """

    model: ModelState
    stage: Stage
    batches: BatchSchedule
    shares_data: bool
    group: ProcessGroup
    ratios: Sequence[float] | None
    earlier_code_bytes: int = 0
    reserved_bytes: int = 0
    _training: dict[bool, MemoryProfile] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def own_rows(self) -> int:
        """The rows of a batch that fall to this process."""
        shard = Shard.by(self.ratios, self.group.rank) if self.ratios else Shard()
        return max(1, len(range(*shard.of(self.batches.rows))))

    @cached_property
    def _networks(self) -> tuple[Network, Network]:
        return self.stage.networks(self.model)

    @property
    def network(self) -> Network:
        return self._networks[1]

    @cached_property
    def layer_names(self) -> set[str]:
        """The names of the layers that it runs, frozen or trained."""
        return {layer.name for network in self._networks for layer in network.layers}

    @cached_property
    def matrices(self) -> list[Parameter]:
        return [param for param in self.network.params if param.is_matrix]

    @cached_property
    def untrained(self) -> set[Parameter]:
        """The parameters that the stage uses but does not train, and so places as idle."""
        return {*self._networks[0].used_params, *self.network.held}

    @cached_property
    def obstacles_to_splitting(self) -> list[str]:
        """The reasons why micro-batches would give another result than a whole batch."""
        found = [
            f"the module {layer.name} {layer.obstacle_to_splitting}"
            for layer in self.network.layers
            if layer.obstacle_to_splitting
        ]
        if self._coupling_loss:
            found.append(f"{self._coupling_loss} couples rows")
        return found

    @property
    def compares_rows(self) -> bool:
        """Whether it makes tables with a value for each pair of rows."""
        return self._coupling_loss is not None

    @cached_property
    def _coupling_loss(self) -> str | None:
        has_mmd = any(loss.is_one_of("mmd") for loss in self.stage.objective.losses)
        of_algorithm = self.stage.algorithm.coupling_loss(self.stage)
        return of_algorithm or ("the loss 'mmd'" if has_mmd else None)

    @cached_property
    def may_scale_targets(self) -> bool:
        """Whether the targets are scaled, or may be once the data has been read."""
        model = self.model
        is_open = model.standardize and model.has_targets_to_scale
        return bool(model.preprocessor.target_scale or is_open) and not self.stage.reconstructs

    @cached_property
    def formula(self) -> Formula:
        return Formula.of_stage(self.stage.options)

    @cached_property
    def formulas(self) -> dict[Formula, list[Parameter]]:
        return self.stage.formulas(self.network)

    @cached_property
    def state_bytes(self) -> int:
        return sum(state_bytes(params, formula) for formula, params in self.formulas.items())

    def kernel(self, native: bool | None) -> Kernel:
        return self.stage.kernel(self.model, native)

    @property
    def may_replay(self) -> bool:
        """Whether its step may be recorded and replayed.

        That is ruled out by the caller's own code, which may do something else at each call, and by
        a process group, which changes the gradients in the middle of the step.
        """
        has_custom_loss = any(loss.is_custom for loss in self.stage.objective.losses)
        if has_custom_loss or self.network.module_layers or not self.group.is_single_process:
            return False
        return self.model.device == devices.HOST and not self._half

    @property
    def _half(self) -> torch.dtype | None:
        return modes.half_dtype(self.stage.options.amp.precision, self.model.device)

    @cached_property
    def head(self) -> list[Parameter]:
        """The parameters of its temporary heads and decoders."""
        return self.network.params_outside(self.model.network)

    @cached_property
    def best_bytes(self) -> int:
        """The size of its copy of the best weights."""
        left_out = () if self.stage.algorithm.compares_depths else self.head
        kept = bytes_of(set(self.network.changing_params).difference(left_out))
        return kept if self.stage.options.stopping.keep_best else 0

    def bytes_by_kind(self, dense_gradients: Sequence[str]) -> dict[str, int]:
        """Return the size of each kind of store in ``Placement``, wherever it lives."""
        dense = set(dense_gradients)
        idle = bytes_of(set(self.model.network.used_params) - set(self.network.active_params))
        return {
            "weights": bytes_of(self.matrices),
            "state": self.state_bytes,
            "gradients": bytes_of([param for param in self.matrices if param.name in dense]),
            "idle": idle,
            "best": self.best_bytes,
            "features": self._feature_bytes,
        }

    @cached_property
    def _feature_bytes(self) -> int:
        """The size of the cache of frozen features. Data that may vary between epochs has none."""
        batches, network = self.batches, self.network
        sizes = [(batches.train, batches.train.rows), (batches.valid, batches.valid_rows)]
        return sum(
            rows
            * math.prod(self.model.network.shapes(size.shape)[entry.out])
            * network.dtype_of(entry).itemsize
            for size, rows in sizes[: 1 if self.shares_data else 2]
            for entry in network.entries
            if self.stage.frozen and not size.may_vary
        )

    @cached_property
    def row_elements(self) -> dict[str, int]:
        """The size of a row of each of the model's outputs, in the larger of the two datasets."""
        train, valid = self.batches.train.shape, self.batches.valid.shape
        shapes = self.model.network.shapes(train), self.model.network.shapes(valid)
        return {name: max(math.prod(each[name]) for each in shapes) for name in shapes[0]}

    @property
    def progress_file_bytes(self) -> int:
        """The size of the largest file that the stage writes, without header and calibration."""
        weights = bytes_of(self.model.network.used_params) + bytes_of(self.head)
        return weights + self.state_bytes + self.best_bytes

    def has_kernel_scratch(self, recompute: bool) -> bool:
        """Return whether the CPU's kernels allocate large scratch blocks in any of its passes."""
        return self.training(recompute).has_scratch or self.validation.has_scratch

    def code_bytes(self, training: MemoryProfile, micro_batch: int | None = None) -> int:
        """Return the size of the code that the CPU's kernels generate and keep.

        They generate code for each different number of rows. There can be three: a full
        micro-batch, the remainder of a batch, and the remainder of an epoch's last batch. Without
        ``micro_batch``, all three are counted.
        """
        counts, batches = 3, self.batches
        if micro_batch and self.group.is_single_process and not batches.train.may_vary:
            ends = self.own_rows, batches.train.rows % batches.rows
            counts = len({rows % micro_batch for rows in ends} | {0})
        forward = sum(profile.code_bytes for profile in (self.validation, *self.frozen_passes))
        return counts * training.code_bytes + 3 * forward

    def training(self, recompute: bool) -> MemoryProfile:
        """Return the memory profile of a training pass."""
        recompute = recompute and self.stage.may_recompute
        if recompute not in self._training:
            spec = self._trace_spec(self.network, self.batches.train.shape)
            spec = replace(spec, noise=self.stage.noise, half=self._half)
            segments = self.stage.algorithm.segments(self.stage, self.network, recompute)
            self._training[recompute] = spec.training(segments, self.stage.kind_of_pass)
        return self._training[recompute]

    @cached_property
    def validation(self) -> MemoryProfile:
        network = self.stage.algorithm.validated(self.stage, self.network)
        return self._trace_spec(network, self.batches.valid.shape).evaluation()

    @cached_property
    def frozen_passes(self) -> list[MemoryProfile]:
        shapes = {self.batches.train.shape, self.batches.valid.shape} if self.stage.frozen else ()
        specs = (self._trace_spec(self._networks[0], shape) for shape in shapes)
        return [replace(spec, objective=None).inference() for spec in specs]

    def _trace_spec(self, network: Network, shape: Fixed) -> TraceSpec:
        return TraceSpec(
            whole=self.model.network,
            network=network,
            shape=shape,
            objective=self.stage.objective,
            weighted=self.model.weighted or bool(self.stage.options.learning.class_weight),
            reconstructs=self.stage.reconstructs,
            fetched=() if self.model.device == devices.HOST else self.untrained,
        )
