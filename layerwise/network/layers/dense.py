"""Dense layers: ``activation(x @ w + b)``, at each time step or position of the input."""

from collections.abc import Sequence

from torch import Tensor

from ...core.errors import ConfigurationError, unknown
from ..context import Context
from ..parameters import Parameter, Role
from ..shapes import Shape, shared_axes, width
from .base import BuildContext, Layer, Product, only


class _Affine(Layer):
    """A layer that multiplies by a matrix and adds its bias ``b``."""

    b: Parameter

    def _affine(
        self, x: Tensor, matrix: Parameter, context: Context, transposed: bool = False
    ) -> Tensor:
        bias = context.tensor(self.b, x.device)
        if context.access.half:  # Add the bias separately, to keep it in full precision.
            return self._widened(context.multiply(x, matrix, transposed)).add_(bias)
        return context.multiply(x, matrix, transposed, bias)


def _with_axes_of(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], -1)


class Dense(_Affine):
    """A fully connected layer. With several inputs, it sums the products of a matrix for each."""

    def _set_up(self, build: BuildContext) -> None:
        size, widths = self._given_size(), [width(shape) for shape in build.shapes]
        names = [f"w_{name}" for name in build.inputs] if len(widths) > 1 else ["w"]
        if len(set(names)) < len(names):
            raise ConfigurationError("it lists an input twice; list each once.")
        std = self._starting_std(sum(widths))
        self.matrices = [
            self._add_weights(name, (size, inputs), std, Role.MATRIX)
            for name, inputs in zip(names, widths, strict=True)
        ]
        self.w, self.b = self.matrices[0], self._add("b", (size,))

    @property
    def products(self) -> list[Product]:
        return [Product(matrix, self.b if matrix is self.w else None) for matrix in self.matrices]

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return *shared_axes(shapes), self._given_size()

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        total = self._affine(inputs[0], self.w, context)
        for index in range(1, len(inputs)):
            total.add_(context.multiply(inputs[index], self.matrices[index]))
        return _with_axes_of(inputs[0], total)


def _named_partner(name: str, build: BuildContext) -> Dense:
    if name not in build.below:
        raise ConfigurationError(unknown("partner", name, build.below))
    partner = build.below[name]
    if not isinstance(partner, Dense) or len(partner.inputs) > 1:
        raise ConfigurationError(f"its partner {name} must be an 'ff' layer with one input.")
    return partner


class Tied(_Affine):
    """A decoder that multiplies by its partner's matrix, transposed. Only its bias is its own."""

    def _set_up(self, build: BuildContext) -> None:
        inputs = width(only(build.shapes))
        name = self.spec.partner
        self.partner = _named_partner(name, build) if name else self._nearest_partner(build, inputs)
        if self.partner.size != inputs:
            raise ConfigurationError(
                f"it reads {inputs} values, but its partner {self.partner.name} gives "
                f"{self.partner.size}. Choose another partner, or match the sizes."
            )
        self.b = self._add("b", self.partner.w.shape[:1])

    def _nearest_partner(self, build: BuildContext, inputs: int) -> Dense:
        """Return the nearest untied layer of the right shape, so that pairs nest like brackets."""
        taken = {layer.partner for layer in build.below.values() if isinstance(layer, Tied)}
        dense = [layer for layer in build.below.values() if isinstance(layer, Dense)]
        for layer in reversed(dense):
            is_free = len(layer.inputs) == 1 and layer not in taken
            if is_free and layer.w.shape == (self.spec.size or layer.w.shape[0], inputs):
                return layer
        raise ConfigurationError(
            f"it has no partner: no free 'ff' layer below it maps {self.spec.size or 'its'} inputs "
            f"to {inputs} outputs. Mirror the layers below, or name one with partner=."
        )

    def _links(self) -> dict[str, object]:
        return {"partner": self.partner.name}

    @property
    def used_params(self) -> list[Parameter]:
        return [self.partner.w, *self.params]

    @property
    def products(self) -> list[Product]:
        return [Product(self.partner.w, self.b, is_transposed=True)]

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return *only(shapes)[:-1], self.b.shape[0]

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        total = self._affine(inputs[0], self.partner.w, context, transposed=True)
        return _with_axes_of(inputs[0], total)
