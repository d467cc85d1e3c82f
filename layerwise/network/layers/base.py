"""The base class of layers, and the layer through which values enter a network."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...core import seeds
from ...core.errors import ConfigurationError
from ...core.units import printable
from ...storage.store import cast
from ..activations import parse_activation
from ..context import Context, Values
from ..parameters import Bounded, Diagonal, Initializer, Parameter, Role
from ..shapes import Fixed, Shape, describe, width
from ..specs import LayerSpec

_STRUCTURE = {
    *("filter_size", "stride", "border_mode", "direction", "worker", "vocabulary"),
    *("dilation", "margins"),
    *("leaves_reversed", "reset", "peepholes", "outer_bias", "factor_bias", "activates", "periods"),
}


@dataclass(frozen=True)
class BuildContext:
    """What a new layer is built from: the outputs that it reads, their shapes, the layers below."""

    inputs: tuple[str, ...]
    shapes: tuple[Shape, ...]
    dtype: torch.dtype
    key: seeds.Key = ()
    is_output: bool = False
    below: Mapping[str, "Layer"] = field(default_factory=dict)
    module: torch.nn.Module | None = None


class Product(NamedTuple):
    """A layer's use of a matrix, with the bias that is added to the result."""

    matrix: Parameter
    bias: Parameter | None
    is_transposed: bool = False


class Layer:
    """The base class of layers.

    A subclass makes its parameters in ``_set_up``, works out its shape in ``shape_for``, and
    computes its output before the activation in ``_transform``.
    """

    needed_axes: ClassVar[int] = 0  # How many axes of time or space its input must have.
    is_pointwise: ClassVar[bool] = True  # Whether it treats each step or position independently.
    vocabulary: int | None = None  # How many ids it knows, if it reads ids.
    obstacle_to_splitting: str | None = None  # Why micro-batches would change its result.
    has_channels_first = False
    _zero_starts: dict[Parameter, Initializer] = {}  # noqa: RUF012  It is never mutated.
    is_activated_last = True  # Its ``:out`` is the activation of its ``:pre``.

    def __init__(self, spec: LayerSpec, build: BuildContext) -> None:
        self.spec, self.name, self.inputs = spec, spec.name, build.inputs
        self._dtype, self._key, self._is_output = build.dtype, build.key, build.is_output
        self.activation = parse_activation(spec.activation)
        self.params: list[Parameter] = []
        self._set_up(build)
        self.output_shape = self.shape_for(build.shapes)
        self.size = width(self.output_shape)
        if spec.size not in (None, self.size):
            raise ConfigurationError(
                f"its size is {spec.size}, but from {', '.join(map(describe, build.shapes))} it "
                f"gives {describe(self.output_shape)}. Correct the size, or leave it out."
            )
        self.learned: dict[str, Parameter] = {}
        for each in self.activation.learned:
            shape = self._activated_units(), *each.per_unit
            self.learned[each.name] = self._add(each.name, shape, each.mean, each.std)
        self.out = f"{self.name}:out"
        self.pre = f"{self.name}:pre" if self.params or spec.activation != "linear" else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {printable(self.name)} {self.size} {self.spec.activation}>"

    def outline(self, usual_input: str) -> str:
        """Return a line that describes the layer's structure, so that two can be compared."""
        size = "x".join(str(length or "any") for length in self.output_shape)
        details = self.structure
        if self.inputs != (usual_input,):
            details["inputs"] = self.inputs
        form = [] if self.spec.form in ("input", "ff") else [self.spec.form]
        words = [self.name, size, self.spec.activation, *form]
        return " ".join(words + [f"{key}={value}" for key, value in details.items()])

    @property
    def structure(self) -> dict[str, object]:
        """The settings, besides its form and activation, that decide what it computes."""
        given = self.spec.as_dict().items()
        return {k: v for k, v in given if k in _STRUCTURE and v is not False} | self._links()

    @property
    def has_added_axis(self) -> bool:
        """Whether it is an input such as ``(None,)``, which is held with a last axis of 1."""
        return self.spec.shape[-1:] == (None,)

    def _links(self) -> dict[str, object]:
        """Return what its outline needs besides the spec's structure."""
        return {}

    @property
    def output_names(self) -> tuple[str, ...]:
        return (self.pre, self.out) if self.pre else (self.out,)

    @property
    def used_params(self) -> list[Parameter]:
        """Its own parameters, and any that it shares."""
        return self.params

    @property
    def own_params(self) -> list[Parameter]:
        """The parameters and buffers that are saved under its name."""
        return [param for param in self.used_params if param.name.startswith(f"{self.name}.")]

    @property
    def products(self) -> list[Product]:
        """Its uses of matrices."""
        return []

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        """Return its output's shape for such inputs, or raise ``ConfigurationError``."""
        raise NotImplementedError

    def forward(self, values: Values, context: Context) -> None:
        """Add its outputs to ``values``."""
        x = self._widened(self._transform([values[name] for name in self.inputs], context))
        if self.pre:
            x = values[self.pre] = context.hook(self.pre, x)
            x = self._finish(x, context)
        values[self.out] = context.hook(self.out, x)

    def _set_up(self, build: BuildContext) -> None:
        """Check the spec and add the parameters. It runs before ``shape_for``."""

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        raise NotImplementedError

    def _finish(self, pre: Tensor, context: Context) -> Tensor:
        return self._activate(pre, context)

    def _activate(self, x: Tensor, context: Context) -> Tensor:
        learned = {}
        for name, param in self.learned.items():
            learned[name] = context.tensor(param, x.device).to(x.dtype)
        return self.activation.apply(x, learned)

    def _activated_units(self) -> int:
        return self.size

    def _widened(self, x: Tensor) -> Tensor:
        """Cast the output layer's result to full precision, in which the loss is computed."""
        return cast(x, self._dtype) if self._is_output else x

    def _given_size(self) -> int:
        if self.spec.size is None:
            raise ConfigurationError(f"the form {self.spec.form!r} needs a size, its width.")
        return self.spec.size

    def _add(self, name: str, shape: Fixed, mean: float = 0.0, std: float = 0.0) -> Parameter:
        values = Initializer(shape, self._dtype, (*self._key, name), mean, std)
        self.params.append(Parameter(f"{self.name}.{name}", values))
        return self.params[-1]

    def _add_weights(
        self, name: str, shape: Fixed, std: float, role: Role, is_square: bool | None = None
    ) -> Parameter:
        """Add weights that are initialized as the spec says, with ``std`` if it gives none.

        A recurrent cell passes ``is_square``, which says whether each gate's matrix is square.
        There, the spec's ``diagonal`` and ``radius`` apply only to square matrices.
        """
        spec, key = self.spec, (*self._key, name) if self.params else self._key
        normal = key, spec.mean, std if spec.std is None else spec.std, spec.sparsity
        values = Initializer(shape, self._dtype, *normal)
        if spec.diagonal and is_square is not False:
            values = Diagonal(shape, self._dtype, key, spec.diagonal, is_stacked=bool(is_square))
        elif spec.radius and is_square:
            values = Bounded(shape, self._dtype, *normal, spec.radius)
        self.params.append(Parameter(f"{self.name}.{name}", values, role))
        if spec.std is None and not (std or spec.mean or spec.diagonal):
            self._zero_starts = self._zero_starts | {self.params[-1]: values}
        return self.params[-1]

    @property
    def starts_at_zero(self) -> bool:
        return bool(self._zero_starts)

    def start_away_from_zero(self) -> None:
        """If it is an output layer that starts at zero, give it small random weights instead."""
        for param, start in self._zero_starts.items():
            start = replace(start, std=0.3 / math.sqrt(math.prod(start.shape[1:])))
            if param.place:
                param.store.fill(start)
            else:
                param.values = start

    def _starting_std(self, fan_in: int) -> float:
        # A random output layer on top of a wide one starts far from the targets, and the large
        # gradients that correct it harm the layers below. So it starts at zero.
        if self._is_output and self.spec.activation in ("linear", "softmax"):
            return 0.0
        gain = self.activation.functions[0].variance_gain
        return math.sqrt(gain / fan_in / (1 - self.spec.sparsity))


class Input(Layer):
    """A layer that takes a value from outside the network, under the name that ``build`` gives."""

    def __init__(self, spec: LayerSpec, build: BuildContext) -> None:
        super().__init__(spec, build)
        (self.out,) = build.inputs

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        return inputs[0]


def joined(inputs: Sequence[Tensor]) -> Tensor:
    """Return the inputs concatenated along their last axis. A single one is not copied."""
    return inputs[0] if len(inputs) == 1 else torch.cat(list(inputs), dim=-1)


def only(shapes: Sequence[Shape]) -> Shape:
    """Return the shape of a layer's one input, or raise if it has several."""
    if len(shapes) > 1:
        raise ConfigurationError("it takes one input. Join these with a 'concat' layer first.")
    return shapes[0]
