"""Layer normalization (Ba, Kiros and Hinton 2016), as ``torch.nn.LayerNorm``."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from ..context import Context
from ..shapes import Shape, width
from .base import BuildContext, Layer, only


class LayerNorm(Layer):
    """A layer that standardizes the last axis, and then multiplies by ``w`` and adds ``b``."""

    def _set_up(self, build: BuildContext) -> None:
        shape = (width(only(build.shapes)),)
        self.w, self.b = self._add("w", shape, mean=1.0), self._add("b", shape)

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        return only(shapes)

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        (x,) = inputs
        w, b = (context.tensor(param, x.device) for param in (self.w, self.b))
        result = functional.layer_norm(x.to(w.dtype), w.shape, w, b)
        return result if self._is_output else result.to(x.dtype)
