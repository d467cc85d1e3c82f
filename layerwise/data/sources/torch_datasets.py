"""Makes a map-style torch ``Dataset`` look like one array for each part of its items."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from ...core.errors import DataError
from .column_names import by_name, shared_columns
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
        self._given = self._fetched(0)
        self.columns = [shared_columns([part]) for part in self._given]
        if any(self.columns):  # Labels that change from item to item are not names of columns.
            pairs = zip(self._given, self._fetched(self.count - 1), strict=False)
            self.columns = [shared_columns(pair) for pair in pairs]
        self.wanted = {index: (name, names) for index, names in enumerate(self.columns) if names}
        self.first = self._arrays(self._given, 0)
        self._latest: tuple[list[int], list[list[NDArray[Any]]]] = [], []

    def match(self, index: int, name: str, columns: Sequence[str]) -> None:
        """From now on, give these columns of part ``index``, wherever it has names for them."""
        self.wanted[index] = name, tuple(columns)
        self.first = self._arrays(self._given, 0)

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
        parts = self._arrays(self._fetched(number), number)
        shapes, wanted = ([part.shape for part in each] for each in (parts, self.first))
        if shapes != wanted:
            raise DataError(
                f"item {number} of the {self._name} has parts of shapes {shapes}, but item 0 has "
                f"{wanted}. Pad them to one shape."
            )
        return parts

    def _fetched(self, number: int) -> list[Any]:
        item = self._dataset[number]
        if isinstance(item, Mapping):
            raise DataError(f"the items of the {self._name} are dicts; give (x, y) tuples.")
        is_row = isinstance(item, list) and all(np.isscalar(value) for value in item)
        return list(item) if isinstance(item, tuple | list) and not is_row else [item]

    def _arrays(self, parts: list[Any], number: int) -> list[NDArray[Any]]:
        arrays = []
        for index, part in enumerate(parts):
            if wanted := self.wanted.get(index):
                part = by_name(wanted[0], part, wanted[1])
            arrays.append(self._copied(part, number))
        return arrays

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
    is_held = False
    may_vary = True
    in_memory = None

    def __init__(self, items: _Items, index: int) -> None:
        self._items, self._index = items, index
        self._describe(items.columns[index])

    def match(self, name: str, columns: Sequence[str]) -> None:
        """Pick these columns by name, if the items have names for theirs."""
        self._items.match(self._index, name, columns)
        self._describe(self.columns and tuple(columns))

    def _describe(self, columns: tuple[str, ...] | None) -> None:
        first, self.columns = self._items.first[self._index], columns
        self.shape, self.dtype = (self._items.count, *first.shape), first.dtype

    def column_dtypes(self) -> list[str]:
        return [self.dtype.name]

    def read(self, rows: Rows) -> NDArray[Any]:
        return self._items.part(rows, self._index)
