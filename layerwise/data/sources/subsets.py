"""``layerwise.rows`` and ``layerwise.windows``: views of data that is not read until it is used."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.errors import DataError
from ...options import checks
from ...preprocess.window import Window
from .readers import MAX_PARTS, in_native_order, refuse_closed
from .selections import Selection, select
from .source import Selected, Source
from .torch_datasets import dataset_parts, is_dataset
from .windows import Windows


class Subset(Selected):
    """Some rows of an array, a table or a file. They are read only when they are asked for."""

    def __init__(self, whole: Any, index: Any) -> None:
        source = Source("values", whole)
        self._source = source.selecting(
            index if isinstance(index, Selection) else select(index, source.shape[0])
        )
        self.whole = whole.whole if isinstance(whole, Subset) else whole
        self.selection = self._source.selection
        self.shape, self.dtype = self._source.shape, source.reader.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        kind = "windows" if isinstance(self.whole, Windows) else f"a {type(self.whole).__name__}"
        return f"<{len(self):,} rows of {kind}, shape {self.shape}>"

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if isinstance(first, int | np.integer):
            return self[[range(len(self))[first]]][(0, *rest)]
        chosen = select(slice(None) if first is Ellipsis else first, len(self))
        if not chosen.count:
            return np.empty((0, *self.shape[1:]), self.dtype)[(first, *rest)]
        values = self._source.read(chosen.all_rows())
        return values[(first if first is Ellipsis else slice(None), *rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)


def rows(data: Any, index: Any) -> Any:
    """Return a lazy subset of the rows of ``data``. Nothing is read until it is used.

    ``data`` is one part (an array, a tensor, an HDF5 dataset or a pandas object), a tuple of parts
    such as ``(x, y)``, or a torch ``Dataset``. ``index`` is a slice, an array of row numbers or a
    boolean mask. The result can be given wherever ``data`` can, as in ``net.finetune(rows((x, y),
    slice(1000)))``.

    Raises ``DataError`` if ``index`` does not fit the data, or if the parts differ in length.
    """
    refuse_closed("data", data)
    if is_dataset(data):
        return torch.utils.data.Subset(data, select(index, len(data)).all_rows().tolist())
    if hasattr(data, "iloc"):  # Its columns are matched and checked where it is used.
        chosen = select(index, len(data))
        return in_native_order(data).iloc[index if isinstance(index, slice) else chosen.all_rows()]
    if not _lists_parts(data):
        return Subset(data, index)
    lengths = [len(x) if hasattr(x, "iloc") else Source("values", x).shape[0] for x in data]
    if len(set(lengths)) > 1:
        raise DataError(f"the parts have {lengths} rows. They need the same number.")
    return (list if isinstance(data, list) else tuple)(rows(part, index) for part in data)


def windows(frames: Any, size: int, step: int = 1) -> Any:
    """Return overlapping windows of ``frames`` as rows, without storing any frame twice.

    Row ``i`` is the frames ``i * step`` to ``i * step + size - 1``, flattened. ``frames`` is
    anything that inputs may be, such as an array, a DataFrame or an HDF5 dataset, and so is the
    result. To predict each next frame: ``net.finetune((windows(frames[:-1], 8), frames[8:]))``.

    Raises ``DataError`` if there are fewer than ``size`` frames.
    """
    size = checks.checked("size", size, checks.whole(1))
    step = checks.checked("step", step, checks.whole(1))
    frames = dataset_parts("frames", frames)[0] if is_dataset(frames) else frames
    count, *frame_shape = Source("frames", frames).shape
    if count < size:
        raise DataError(f"there are {count} frames, too few for a window of {size}.")
    selection = None
    if isinstance(frames, Subset):
        frames, selection = frames.whole, frames.selection
    window = Window(size, min(step, 2**40), 0, True, tuple(frame_shape))
    return Subset(Windows(frames, selection, window, (count,)), slice(None))


def _lists_parts(data: Any) -> bool:
    """Return whether ``data`` is a sequence of parts, and not of rows.

    It is if it is a tuple of arrays, or a short list that starts with a matrix.
    """
    if not isinstance(data, tuple | list) or not data:
        return False
    if isinstance(data, tuple):
        return hasattr(data[0], "__len__") or hasattr(data[0], "shape")
    return len(data) <= MAX_PARTS and len(getattr(data[0], "shape", ())) > 1
