"""Rebuilds NumPy's arrays and scalars from the records of an inert pickle.

NumPy's own ``__setstate__`` trusts what it is given, so it is never called: a dtype is looked up in
a list of plain numbers, and the bytes must fit the shape exactly.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import CheckpointError
from .inert_pickle import Record, damaged, text
from .opcodes import BLOCK_BYTES, Span, take

_FLOATS = "f2", "f4", "f8"
_INTEGERS = "b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"
_LONGEST_ESCAPE = len(r"\u0000")
# Layers may share an array, but the weights may be at most this many times the size of the file.
_MAX_GROWTH = 4


@dataclass(frozen=True)
class StoredArray:
    """An array whose bytes may still be in the file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool
    data: bytes | str | Span

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def start(self) -> int:
        return self.data.start if isinstance(self.data, Span) else -1


def number(value: object) -> int | float | None:
    """Return the value of a Python number or a NumPy scalar, or ``None`` for anything else."""
    match value:
        case int() | float() if not isinstance(value, int) or abs(value) < 2**63:
            return value
        case Record(package="numpy", name="scalar", args=(kind, data)):
            dtype, raw = _dtype(kind, _FLOATS + _INTEGERS), _as_bytes(_payload(data))
            if dtype is not None and raw is not None and len(raw) == dtype.itemsize:
                scalar: int | float = np.frombuffer(raw, dtype).item()
                return scalar
    return None


def find_array(
    value: object, name: str, shape: tuple[int, ...], allow_integers: bool = False
) -> StoredArray:
    """Check, without reading its data, that ``value`` is an array of floats with this shape."""
    match value:
        case Record(package="numpy", name="_reconstruct", state=(_, sizes, kind, order, data)):
            is_fortran = bool(number(order))
        case Record(package="numpy", name="_frombuffer", args=(data, kind, sizes, order)):
            is_fortran = text(order) == "F"
        case _:
            raise damaged(f"{name!r} is missing, or is not an array")
    dtype, data = _dtype(kind, _FLOATS + _INTEGERS if allow_integers else _FLOATS), _payload(data)
    if dtype is None:
        raise CheckpointError(f"its {name!r} is not an array of floating-point numbers.")
    if not isinstance(sizes, tuple) or tuple(map(number, sizes[: len(shape) + 1])) != shape:
        raise damaged(f"{name!r} does not have the shape of its layer, {shape}")
    if data is None or not _could_fill(data, math.prod(shape) * dtype.itemsize):
        raise _wrong_length(name)
    return StoredArray(shape, dtype, is_fortran, data)


def read_arrays(
    stream: IO[bytes], arrays: Mapping[str, StoredArray], pickle_bytes: int
) -> dict[str, NDArray[Any]]:
    """Read the arrays. Each is writable, in C order and native byte order, and float32 or 64."""
    if sum(array.nbytes for array in arrays.values()) > _MAX_GROWTH * pickle_bytes:
        raise damaged("its weights are larger than the file")
    done: dict[str, NDArray[Any]] = {}
    raw, last = np.empty(0, np.uint8), None
    # A gzipped stream starts over at every step back, so go through it in order, and only once.
    for name, array in sorted(arrays.items(), key=lambda item: item[1].start):
        is_shared = array.data is last
        raw, last = raw if is_shared else _read(stream, array.data, name), array.data
        if raw.size != array.nbytes:
            raise _wrong_length(name)
        values = raw.view(array.dtype).reshape(array.shape, order="F" if array.is_fortran else "C")
        native = np.float64 if array.dtype.itemsize == 8 else np.float32
        done[name] = values.astype(native, order="C", copy=is_shared)
    return {name: done[name] for name in arrays}


def _read(stream: IO[bytes], data: bytes | str | Span, name: str) -> NDArray[np.uint8]:
    """Return an array's raw bytes, from the file if they were left there."""
    if isinstance(data, Span):
        stream.seek(data.start)
        if data.decode is bytes:
            return _read_in_blocks(stream, data.length)
        try:
            data = data.decode(take(stream, data.length))
        except ValueError:
            raise _wrong_length(name) from None
    raw = _as_bytes(data)
    if raw is None:
        raise _wrong_length(name)
    return np.frombuffer(raw, np.uint8).copy()


def _read_in_blocks(stream: IO[bytes], length: int) -> NDArray[np.uint8]:
    raw = np.empty(length, np.uint8)
    for start in range(0, length, BLOCK_BYTES):
        block = raw[start : start + BLOCK_BYTES]
        block[:] = np.frombuffer(take(stream, block.size), np.uint8)
    return raw


def _dtype(value: object, allowed: tuple[str, ...]) -> np.dtype[Any] | None:
    match value:
        case Record(package="numpy", name="dtype", args=(code, *_), state=(_, order, *_)):
            if text(code) in allowed and text(order) in ("<", ">", "=", "|"):
                return np.dtype(f"{text(order)}{text(code)}")
    return None


def _payload(value: object) -> bytes | str | Span | None:
    match value:
        case Record(module="_codecs", name="encode", args=(characters, _)):
            value = characters  # How Python 3 writes bytes below protocol 3: as Latin-1 text.
    return value if isinstance(value, bytes | str | Span) else None


def _as_bytes(data: object) -> bytes | None:
    if not isinstance(data, str):
        return data if isinstance(data, bytes) else None
    try:
        return data.encode("latin-1")
    except UnicodeEncodeError:
        return None


def _could_fill(data: bytes | str | Span, nbytes: int) -> bool:
    """Return whether ``data`` has a length that could decode to ``nbytes`` bytes."""
    if not isinstance(data, Span):
        return len(data) == nbytes
    longest = nbytes if data.decode is bytes else _LONGEST_ESCAPE * nbytes
    return nbytes <= data.length <= longest


def _wrong_length(name: str) -> CheckpointError:
    return damaged(f"the bytes of {name!r} do not fit its shape")
