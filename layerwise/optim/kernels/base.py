"""The interface of a kernel: it applies a formula to tiles, and tells the plan what that takes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...backend.native.cpu import CpuProducts
from ...network.parameters import Parameter
from ...storage.gradient import Gradient
from ..formula import Adjustment, Formula

Scalars = tuple[float, ...]
"""The numbers of one update: the fields of an ``Adjustment``, and then ``Formula.scalars``."""


class Tile(NamedTuple):
    """Some rows of a parameter's gradient.

    ``weights`` are the same rows of the parameter, on the device. They may be ``None`` for a norm
    that includes no penalty. ``unit_scales`` has a clipping factor for each row.
    """

    param: Parameter | None
    gradient: Gradient
    rows: slice
    weights: Tensor | None
    unit_scales: Tensor | None = None


class TileSpec(NamedTuple):
    """A tile as the plan sees it. ``depth`` is the rows of its gradient's factors, or 0.

    If torch forms the tile, the result takes ``formed_bytes``, and the product needs another
    ``forming_bytes`` while it runs. ``whitening_bytes`` are the peak of the whitened rule before
    the first tile, and what it holds while the tiles are updated.
    """

    shape: tuple[int, ...]
    steps: frozenset[str]
    depth: int = 0
    formed_bytes: int = 0
    forming_bytes: int = 0
    takes_norms: bool = False
    whitening_bytes: tuple[int, int] = 0, 0


class Kernel(ABC):
    """Code that applies a formula to tiles of one dtype.

    ``products`` are native matrix products that come with it, for the forward and backward passes.
    """

    is_native = False
    products: CpuProducts | None = None

    def __init__(self, formula: Formula, dtype: torch.dtype) -> None:
        self.formula, self.dtype = formula, dtype

    def fuses(self, depth: int) -> bool:
        """Return whether it can update straight from factors with this many rows."""
        return False

    @abstractmethod
    def update(self, tile: Tile, state: Sequence[Tensor], scalars: Scalars) -> None:
        """Change the tile's weights and their ``state`` in place."""

    @abstractmethod
    def row_squares(self, tile: Tile, adjustment: Adjustment) -> Tensor:
        """Return the squared norm of each row of the adjusted gradient. A vector is one row."""

    @abstractmethod
    def scratch_bytes(self, tile: TileSpec) -> int:
        """Return the most that ``update`` or ``row_squares`` allocates at once."""
