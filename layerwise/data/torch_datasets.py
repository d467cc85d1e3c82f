"""Makes a map-style torch ``Dataset`` look like one array for each part of its items."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from ..errors import DataError
from .readers import Reader, Rows, as_array


def is_dataset(data: Any) -> bool:
    """Return whether ``data`` is a map-style ``Dataset``, or behaves like one."""
    if isinstance(data, Dataset):
        return not isinstance(data, IterableDataset)
    is_other = isinstance(data, str | bytes | list | tuple | range | Mapping) or callable(data)
    has_items = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return has_items and not (is_other or hasattr(data, "__iter__") or hasattr(data, "shape"))


def dataset_parts(name: str, dataset: Any) -> list[Any]:
    """Return a tensor or a reader for each part of the dataset's items, such as x and y."""
    if type(dataset) is TensorDataset:
        return list(dataset.tensors)
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise DataError(f"the {name} is a Dataset without a length, or with no items.")
    items = _Items(name, dataset)
    return [ItemPart(items, index) for index in range(len(items.first))]


class _Items:
    """The items of a ``Dataset``, each fetched once for all its parts.

    A random augmentation changes the parts together, so they must come from one fetch.
    """

    def __init__(self, name: str, dataset: Any) -> None:
        self._name, self._dataset, self.count = name, dataset, len(dataset)
        self.first = self._parts(0)
        self._latest: tuple[list[int], list[list[NDArray[Any]]]] = [], []

    def part(self, rows: Rows, index: int) -> NDArray[Any]:
        """Return part ``index`` of these items, stacked."""
        numbers = list(range(self.count)[rows]) if isinstance(rows, slice) else rows.tolist()
        if numbers != self._latest[0]:
            self._latest = numbers, [self._like_first(number) for number in numbers]
        values = np.stack([parts[index] for parts in self._latest[1]])
        if not index:  # The inputs are read last, and the next epoch must draw anew.
            self._latest = [], []
        return values

    def _like_first(self, number: int) -> list[NDArray[Any]]:
        """Return the parts of an item. Raise if their shapes differ from those of item 0."""
        parts = self._parts(number)
        shapes, wanted = ([part.shape for part in each] for each in (parts, self.first))
        if shapes != wanted:
            raise DataError(
                f"item {number} of the {self._name} has parts of shapes {shapes}, but item 0 has "
                f"{wanted}. Pad them to one shape."
            )
        return parts

    def _parts(self, number: int) -> list[NDArray[Any]]:
        item = self._dataset[number]
        if isinstance(item, Mapping):
            raise DataError(f"the items of the {self._name} are dicts; give (x, y) tuples.")
        is_row = isinstance(item, list) and all(np.isscalar(value) for value in item)
        parts = item if isinstance(item, tuple | list) and not is_row else [item]
        return [self._copied(part, number) for part in parts]

    def _copied(self, part: Any, number: int) -> NDArray[Any]:
        if isinstance(part, torch.Tensor):
            part = as_array(part)
        try:
            return np.array(part)
        except ValueError:
            raise DataError(f"item {number} of the {self._name} is ragged. Pad it.") from None


class ItemPart(Reader):
    """Reads one part of each item of a ``Dataset``."""

    is_slow = True
    in_memory = None

    def __init__(self, items: _Items, index: int) -> None:
        self._items, self._index = items, index
        self.shape, self.dtype = (items.count, *items.first[index].shape), items.first[index].dtype

    def column_dtypes(self) -> list[str]:
        return [self.dtype.name]

    def read(self, rows: Rows) -> NDArray[Any]:
        return self._items.part(rows, self._index)
