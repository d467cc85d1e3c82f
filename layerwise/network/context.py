"""The context through which a forward pass reaches parameters and reports its outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend.native.cpu import CpuProducts
from ..core import seeds
from ..storage.gradient import AutogradGradient, Gradient, MatrixGradient
from ..storage.product import Matrix, product
from ..storage.store import Readable
from ..storage.tiles import ALL_ROWS
from .parameters import Parameter
from .shapes import Fixed

Values = dict[str, Tensor]  # Outputs by name, such as ``hid1:out``.
Hook = Callable[[str, Tensor], Tensor]  # Gets each output by name, and returns it or a replacement.


def owner(output_name: str) -> str:
    """Return the name of the layer that gives this output."""
    return output_name.rpartition(":")[0]


def identity_hook(name: str, value: Tensor) -> Tensor:
    return value


class ParameterAccess:
    """Says how passes read parameters: the tile size, the precision, and where gradients go.

    All passes of a stage share one. A parameter that has an entry in ``averages`` is read from
    there instead.
    """

    keeps_changes = True

    def __init__(
        self,
        tile_elements: int,
        gradients: Mapping[Parameter, Gradient] | None = None,
        half: torch.dtype | None = None,
        products: CpuProducts | None = None,
        averages: Mapping[Parameter, Readable] | None = None,
    ) -> None:
        self._averages = averages or {}
        self.half, self._tile_elements, self._products = half, tile_elements, products
        self._leaves: dict[Parameter, Tensor] = {}
        self._matrices: dict[Parameter, Matrix] = {}
        for param, gradient in (gradients or {}).items():
            if isinstance(gradient, AutogradGradient):
                self._leaves[param] = gradient.leaf
            elif isinstance(gradient, MatrixGradient):
                self._matrices[param] = Matrix(param.values, tile_elements, gradient, products)

    def matrix(self, param: Parameter) -> Matrix:
        """Return a matrix parameter as an operand of ``product``."""
        trained = self._matrices.get(param)
        return trained or Matrix(self._values(param), self._tile_elements, None, self._products)

    def tensor(self, param: Parameter, device: torch.device) -> Tensor:
        """Return any other parameter as a tensor, which is an autograd leaf if it is trained."""
        leaf = self._leaves.get(param)
        return self._values(param).read(ALL_ROWS, device) if leaf is None else leaf

    def _values(self, param: Parameter) -> Readable:
        return self._averages.get(param, param.values)


@dataclass(slots=True)
class Context:
    """The state of one forward pass. Layers themselves never change.

    ``targets`` tells temporary heads what to fit, by the name of the output that a loss reads. A
    training pass has a ``training_key``, which seeds the modules. If the pass ``will_repeat``, it
    leaves the modules' buffers unchanged. If ``carried`` is given, recurrent layers start from the
    step count and the state in it, and store their final ones there, and convolutions add no
    borders. ``differentiates_twice`` says
    that the loss itself contains a derivative. If it ``recomputes``, modules keep few activations.
    """

    access: ParameterAccess
    hook: Hook = identity_hook
    targets: Mapping[str, Tensor] | None = None
    training_key: seeds.Key | None = None
    will_repeat: bool = False
    carried: dict[str, tuple[int, tuple[Tensor, ...]]] | None = None
    differentiates_twice: bool = False
    recomputes: bool = False

    @property
    def keeps_changes(self) -> bool:
        return self.access.keeps_changes and not self.will_repeat

    def multiply(
        self, x: Tensor, param: Parameter, transposed: bool = False, bias: Tensor | None = None
    ) -> Tensor:
        """Return ``x`` times a matrix, with one row for each row, step or position of ``x``."""
        rows = x if x.ndim == 2 else x.flatten(end_dim=-2)
        return product(self.narrowed(rows), self.access.matrix(param), transposed, bias)

    def narrowed(self, x: Tensor) -> Tensor:
        """Return ``x`` in half precision, if the pass uses that."""
        return x.to(self.access.half) if self.access.half else x

    def tensor(self, param: Parameter, device: torch.device) -> Tensor:
        return self.access.tensor(param, device)

    def target_shape(self, layer: str) -> Fixed:
        """Return the shape of a row of the targets for this layer's output."""
        found = (y for name, y in (self.targets or {}).items() if owner(name) == layer)
        return tuple(next(found).shape[1:])
