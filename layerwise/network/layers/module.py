"""The layer that wraps a caller's ``torch.nn.Module``, and its placeholder when a file is read."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ...backend import devices, modes
from ...backend.torch_internals import ConvNd, DropoutNd, backward_hooks
from ...core.errors import ConfigurationError, warn
from ...storage.store import DTYPES, dtype_name
from ..context import Context, owner
from ..modules.generators import DropoutMode
from ..modules.linear import as_linear, can_factor, factored_linear
from ..modules.probing import Probe, Trial, row_shape
from ..modules.runner import ModuleRunner, seeded
from ..modules.tensors import ModuleStore
from ..parameters import Initializer, ModuleParameter, Parameter, Role
from ..shapes import Fixed, Shape, fixed
from .base import BuildContext, Input, Layer, Product, only

# Pairs of lengths to try for an input axis of any length. Comparing the two outputs shows which of
# their axes depend on it.
_TRIAL_LENGTHS = (16, 32), (64, 128), (256, 512), (4, 8), (2, 3)
LONGEST_TRIAL = max(map(max, _TRIAL_LENGTHS))


class _Described(Layer):
    """A layer whose spec lists its tensors, which is all that a file knows of a module."""

    is_pointwise = False

    def _links(self) -> dict[str, object]:
        shapes = repr([(name, shape) for name, shape, _ in self.spec.tensors])
        return {"tensors": hashlib.sha256(shapes.encode()).hexdigest()[:8]}


class AbsentModule(_Described):
    """A placeholder that holds a saved module's tensors, but cannot compute."""

    def _set_up(self, build: BuildContext) -> None:
        if not self.spec.shape:
            raise ConfigurationError("the form 'module' needs one, as in dict(module=nn.GELU()).")
        self.vocabulary = self.spec.vocabulary
        for name, shape, dtype in self.spec.tensors:
            self.params.append(Parameter(f"{self.name}.{name}", Initializer(shape, DTYPES[dtype])))

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return self.spec.shape


class ModuleLayer(_Described):
    """A layer that runs a caller's module.

    The weights of its linear layers are matrices, unless the module also uses them in another way.
    If the layer ``is_frozen``, the module runs in evaluation mode and changes no buffer.
    """

    is_frozen = False

    def _set_up(self, build: BuildContext) -> None:
        assert build.module is not None
        self.module, self._runner = build.module, ModuleRunner(build.module)
        self._shapes: dict[Shape, Shape] = {}
        shape = self._find_input(build)
        training, applying = self._probe.run(shape, is_training=True), self._probe.run(shape)
        self._generators = {True: training.generators, False: applying.generators}
        parts = list(self.module.modules())
        if any(isinstance(part, DropoutNd) for part in parts):  # Its rate may be raised later.
            self._generators[True] = training.generators | {"torch"}
        self._runner.generators = self._generators[True] | self._generators[False]
        self.changes_input = training.changes_input or applying.changes_input
        self.outputs_probabilities = applying.ends_in_softmax and self.spec.activation == "softmax"
        self._needs_two_rows = self._probe.needs_two_rows(shape)
        self._small_shape = self._probe.computable_shape(shape)
        self._require_separate_rows()
        if self._runner.batch_norms or self._couples_rows(is_training=True):
            self.obstacle_to_splitting = "couples rows"
        elif not self._small_shape:
            self.obstacle_to_splitting = "may couple rows, which are too large to try"
        matrices = training.multiplied - training.used_otherwise - applying.used_otherwise
        self._adopt_tensors(build, matrices)
        self._describe(self.shape_for(build.shapes), applying)

    def _couples_rows(self, is_training: bool) -> bool:
        shape = self._small_shape
        return shape is not None and self._probe.couples_rows(shape, is_training)

    def _require_separate_rows(self) -> None:
        """Raise if a row's prediction would depend on the rows beside it."""
        if not self._couples_rows(is_training=False):
            return
        problem = (
            "mixes the rows of a batch even in evaluation mode, so a prediction depends on the "
            "rows beside it. The first axis is the rows: give attention and recurrent layers "
            "batch_first=True and an axis of time, and let batch norm track its running averages."
        )
        if not self.spec.kind:
            raise ConfigurationError(f"its module {problem}")
        warn(f"the module {self.name} {problem}")  # It comes from a file, which must still open.

    def sample_output(self, tensors: Mapping[str, Tensor] | None = None) -> list[float]:
        """Summarize what it computes, with any ``tensors`` for the parameters of those names."""
        given = {key: tensors[x.name] for key, x in self._tensors.items()} if tensors else {}
        probe = replace(self._probe, tensors=given)
        return probe.sample_output(self._small_shape) if self._small_shape else []

    def _find_input(self, build: BuildContext) -> Fixed:
        """Return an input shape that the module accepts.

        If a first layer with an embedding refuses real numbers, it is tried again with ids.
        """
        pattern = only(build.shapes)
        source = build.below[owner(build.inputs[0])]
        parts = self.module.modules()
        tables = [x.num_embeddings for x in parts if isinstance(x, nn.Embedding | nn.EmbeddingBag)]
        self._probe = Probe(self._runner, self._dtype, drops_last_axis=source.has_added_axis)
        try:
            return self._trial_inputs(pattern)[0]
        except ConfigurationError:
            if not (tables and isinstance(source, Input)):
                raise
        self._probe, self.vocabulary = replace(self._probe, reads_ids=True), max(tables)
        return self._trial_inputs(pattern)[0]

    def _trial_inputs(self, pattern: Shape) -> list[Fixed]:
        refusals = []
        for lengths in _TRIAL_LENGTHS if None in pattern else [(0,)]:
            shapes = [tuple(size or length for size in pattern) for length in lengths]
            try:
                for shape in shapes:
                    self.shape_for([shape])
            except ConfigurationError as refusal:
                refusals.append(refusal)
            else:
                return shapes
        raise refusals[0]

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        if (given := only(shapes)) not in self._shapes:
            self._shapes[given] = (
                self._open_shape(given) if None in given else self._probe.run(fixed(given)).shape
            )
        return self._shapes[given]

    def _open_shape(self, pattern: Shape) -> Shape:
        short, long = (self._shapes[shape] for shape in self._trial_inputs(pattern))
        if len(short) != len(long) or short[-1] != long[-1]:
            raise ConfigurationError(
                "the last axis of its output grows with its input. Give the first layer its whole "
                "shape, or have the module put its features last."
            )
        return tuple(a if a == b else None for a, b in zip(short, long, strict=True))

    def _adopt_tensors(self, build: BuildContext, matrices: set[str]) -> None:
        """Make a parameter of each tensor, or reuse that of an earlier layer that shares it."""
        earlier = {
            id(param.module_store.source): param
            for layer in build.below.values()
            if isinstance(layer, ModuleLayer)
            for param in layer._tensors.values()
        }
        self._tensors: dict[str, ModuleParameter] = {}
        self._own: dict[str, ModuleParameter] = {}
        for name, slots in self._runner.slots.items():
            tensor = slots.get()
            role = _role(tensor, slots.is_parameter, name in matrices and can_factor(tensor))
            param = earlier.get(id(tensor))
            if param is None:
                store = ModuleStore(slots, self._dtype)
                kind = _TransposedParameter if slots.orientations == {True} else ModuleParameter
                param = self._own[name] = kind(f"{self.name}.{name}", store, role)
            elif param.is_matrix:
                param.role = role
            self._tensors[name] = param
        self.params += [param for param in self._own.values() if param.is_trained]

    @property
    def products(self) -> list[Product]:
        params = {id(x.module_store.source): x for x in self._tensors.values()}
        return [
            Product(matrix, params.get(id(layer.bias)), layer.is_transposed)
            for layer in filter(None, map(as_linear, self.module.modules()))
            if (matrix := params.get(id(layer.weight))) and matrix.is_matrix
        ]

    def _describe(self, shape: Shape, trial: Trial) -> None:
        stores = {name: param.values for name, param in self._own.items()}
        tensors = tuple((name, x.shape, dtype_name(x.dtype)) for name, x in stores.items())
        kind = type(self.module).__name__
        self.spec = replace(
            self.spec, shape=shape, kind=kind, tensors=tensors, vocabulary=self.vocabulary
        )
        convolutions = [x for x in self.module.modules() if isinstance(x, ConvNd)]
        if convolutions and len(trial.shape) == convolutions[-1].weight.ndim - 1:
            self.has_channels_first = trial.shape[0] in [x.out_channels for x in convolutions]

    def conform(self) -> None:
        """Give the module the model's dtype, once the whole network is known to be valid."""
        for param in self._own.values():
            param.module_store.conform()

    def require_unchanged(self, for_training: bool) -> None:
        """Raise if the module has changed in a way that the model cannot follow."""
        if change := self._runner.change(with_freezing=for_training):
            raise ConfigurationError(
                f"in the module {self.name}, {change} since the model was built. Build a new "
                "model around it; it keeps its weights."
            )

    def warn_of_unkept_state(self) -> None:
        """Warn if the module has state that a saved file will lack."""
        if names := self._runner.unkept_state():
            warn(
                f"the file will lack {', '.join(names[:5])} of the module {self.name}. It holds "
                "the parameters and buffers that the module had when the model was built."
            )

    @property
    def draws(self) -> bool:
        """Whether the module draws from a global random generator."""
        return any(self._generators.values())

    @property
    def used_params(self) -> list[Parameter]:
        return list(dict.fromkeys([*self._tensors.values(), *self.params]))

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        x, is_training = inputs[0], context.training_key is not None and not self.is_frozen
        x = x.squeeze(-1) if self._probe.drops_last_axis else x
        x = x.to(x.dtype if self.vocabulary else self._dtype, copy=self.changes_input)
        tensors = {name: self._tensor(name, x.device, context) for name in self._tensors}
        weights = {name: tensors[name] for name, param in self._tensors.items() if param.is_matrix}
        key = *(context.training_key or ()), self.name
        with (
            seeded(key, x.device, self._generators[is_training]),
            modes.autocast(x.device, self._dtype, context.access.half) as half,
        ):
            multiply = partial(self._multiply, context, half or self._dtype)
            mode = self._runner.linear_mode(weights, multiply, self._refuse_other_use)
            output: Tensor = self._runner.call(
                x,
                tensors,
                linears=mode if weights else None,
                dtype=self._dtype,
                is_training=is_training,
                keeps_changes=context.keeps_changes and not self.is_frozen,
                with_batch_statistics=len(x) > 1 or not self._needs_two_rows,
                dropout=self._dropout(x, context) if is_training else None,
                recomputes=context.recomputes and torch.is_grad_enabled(),
            )
        output = output.reshape(len(x), *row_shape(output, len(x), self.spec.kind))
        output = output if output.dtype == half else output.to(self._dtype)
        if self.outputs_probabilities:  # Take the log, which the layer's softmax then undoes.
            return output.to(self._dtype).clamp(min=torch.finfo(self._dtype).tiny).log()
        return output

    def _dropout(self, x: Tensor, context: Context) -> DropoutMode | None:
        is_real = context.access.keeps_changes  # The plan's trace has no use for the masks.
        may_draw = x.device == devices.HOST and "torch" in self._generators[True]
        if not (is_real and may_draw) or self._runner.has_compiled_part:  # A mode would stop that.
            return None
        *batch, first_row = context.training_key or ()
        return DropoutMode((*batch, self.name), int(first_row), len(x))

    def _tensor(self, name: str, device: torch.device, context: Context) -> Tensor:
        param = self._tensors[name]
        if param.is_matrix:  # The module gets a stand-in, since only its route reads the values.
            nan = torch.full((), math.nan, dtype=self._dtype, device=device)
            return nan.expand(param.values.shape)
        tensor = context.tensor(param, device).view(param.module_store.own_shape)
        if tensor.requires_grad and context.keeps_changes:
            for hook in backward_hooks(param.module_store.source):
                tensor.register_hook(hook)
        needs_copy = param.role is Role.BUFFER and (self.is_frozen or not context.keeps_changes)
        # A recurrent module gets copies too, since cuDNN moves its tensors into one flat buffer.
        return tensor.clone() if needs_copy or self._runner.slots[name].is_recurrent else tensor

    def _multiply(
        self,
        context: Context,
        output_dtype: torch.dtype,
        name: str,
        is_transposed: bool,
        x: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        matrix, dtype = context.access.matrix(self._tensors[name]), context.access.half or x.dtype
        return factored_linear(x, matrix, is_transposed, bias, dtype, output_dtype)

    def _refuse_other_use(self, name: str) -> None:
        raise ConfigurationError(
            f"layer {self.name}: its module now uses {name} outside its linear layer, which it did "
            "not on made-up rows. Give that layer a subclass of its class, which is left alone."
        )


class _TransposedParameter(ModuleParameter):
    """The weight of a layer such as GPT-2's ``Conv1D``, which is stored as (inputs, outputs).

    That is how users see a matrix, so unlike other matrices it is shown as it is stored.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def _transposed_if_matrix(self, array: NDArray[Any]) -> NDArray[Any]:
        return array


def _role(tensor: Tensor, is_parameter: bool, is_matrix: bool) -> Role:
    if not (is_parameter and tensor.requires_grad):
        return Role.FIXED if is_parameter else Role.BUFFER
    return Role.MATRIX if is_matrix else Role.WEIGHTS if tensor.ndim > 1 else Role.OTHER
