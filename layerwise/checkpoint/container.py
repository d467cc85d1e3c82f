"""The bytes of a file: a JSON header and raw tensors, in a pickle of one fixed shape.

``pickle.load`` reads the file as ``finish(begin(version, length, header) + chunks, digest)``.
Because the shape is fixed, our own reader needs no unpickler, and so never runs code from a file.
``docs/progress.rst`` has the layout.
"""

import gzip
import hashlib
import io
import json
import math
import pickle
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from ..core.errors import CheckpointError
from ..storage.store import DTYPES, MAX_TENSOR_AXES, Readable, dtype_name, host_bytes, nbytes
from ..storage.tiles import COPY_ELEMENTS, from_blocks, rows_per_tile, tiles
from . import limits

VERSION = 5
BAD_CHECKSUM = "it is damaged: its checksum does not match. Use another copy."

_MAGIC = b"\x80\x05clayerwise.unpickling\nfinish\nclayerwise.unpickling\nbegin\n"
_FIELDS = struct.Struct("<ci2sqcQ")  # The version, the file's length and the header's.
_CHUNK_FIELDS = struct.Struct("<cQ")
_AFTER_HEADER = pickle.TUPLE3 + pickle.REDUCE
_BEFORE_DIGEST = pickle.SHORT_BINBYTES + b"\x20"
_AFTER_DIGEST = pickle.TUPLE2 + pickle.REDUCE + pickle.STOP

_HEADER_START = len(_MAGIC) + _FIELDS.size
_CHUNK_OVERHEAD = _CHUNK_FIELDS.size + len(pickle.APPEND)
_CLOSING_BYTES = len(_BEFORE_DIGEST) + 32 + len(_AFTER_DIGEST)

ReadChunk = Callable[[int, int], bytearray]
"""Returns a chunk's bytes, given its offset in the file and its size."""


def opening(version: int, length: int, header: bytes) -> bytes:
    """Return the bytes that come before a file's first chunk."""
    return b"".join(_opening(version, length, [header]))


def _opening(version: int, length: int, header: Sequence[bytes]) -> list[bytes]:
    size = sum(map(len, header))
    opcodes = pickle.BININT, version, pickle.LONG1 + b"\x08", length, pickle.BINBYTES8, size
    return [_MAGIC, _FIELDS.pack(*opcodes), *header, _AFTER_HEADER]


def framed(chunk: bytes | memoryview) -> tuple[bytes, bytes | memoryview, bytes]:
    """Return a chunk between the opcodes that append it, without copying it."""
    return _CHUNK_FIELDS.pack(pickle.BINBYTES8, len(chunk)), chunk, pickle.APPEND


def _closing(digest: bytes) -> bytes:
    return _BEFORE_DIGEST + digest + _AFTER_DIGEST


def write(
    stream: IO[bytes],
    header: dict[str, Any],
    tensors: Mapping[str, Readable],
    history: Sequence[bytes] = (),
) -> None:
    """Write a whole file: the header, the tensors in chunks, and the checksum.

    ``history`` is the text of rows that are encoded already. It goes into the model's empty list.
    """
    checksum = hashlib.sha256()
    for part in _parts(header, tensors, history):
        checksum.update(part)
        stream.write(part)
    stream.write(_closing(checksum.digest()))


def _parts(
    header: dict[str, Any], tensors: Mapping[str, Readable], history: Sequence[bytes]
) -> Iterator[bytes | memoryview]:
    """Yield the bytes that the checksum covers, at most one chunk at a time."""
    table = [
        {
            "name": name,
            "shape": values.shape,
            "dtype": dtype_name(values.dtype),
            "chunk_rows": rows_per_tile(values.shape, COPY_ELEMENTS),
        }
        for name, values in tensors.items()
    ]
    # Quotes inside a string are escaped, so the first match is the model's own key.
    start, key, rest = encoded({**header, "tensors": table}).partition(b'"history": [')
    text = [start, key, *history, rest]
    text.append(_padding(sum(map(len, text))))
    payload = sum(nbytes(v) + len(tiles(v.shape)) * _CHUNK_OVERHEAD for v in tensors.values())
    length = _HEADER_START + sum(map(len, text)) + len(_AFTER_HEADER) + payload + _CLOSING_BYTES
    yield from _opening(VERSION, length, text)
    for values in tensors.values():
        for chunk in host_bytes(values):
            yield from framed(chunk)


def encoded(value: Any) -> bytes:
    """Return a header, or a part of one, as JSON. Raise if it could not be read back."""
    text = json.dumps(value, default=_jsonable).encode()
    if limits.is_too_deep(text):
        raise CheckpointError(
            f"the history is nested too deeply: a file may have {limits.MAX_NESTING} levels. "
            "Remove what was added to it."
        )
    return text


def _padding(header_bytes: int) -> bytes:
    """Return the blanks with which a large header passes the check on compression, once gzipped.

    Each blank holds two random bits, so the header cannot shrink by more than 68 times.
    """
    count = header_bytes // 16 if header_bytes > limits.FREE_HEADER_BYTES else 0
    if header_bytes + count > limits.MAX_HEADER_BYTES:
        raise CheckpointError("the history takes more than 1 GiB. Delete some of its rows.")
    return hashlib.shake_128().digest(count).translate(b" \t\n\r" * 64)


def _jsonable(value: Any) -> Any:
    """Convert a value that JSON cannot hold, so that a user's history entry never fails a save."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


@dataclass(frozen=True)
class SavedTensor:
    """A tensor in a file, read a chunk at a time."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    chunk_rows: int
    start: int
    read_chunk: ReadChunk

    @property
    def end(self) -> int:
        return self.start + nbytes(self) + -(-self.shape[0] // self.chunk_rows) * _CHUNK_OVERHEAD

    def read(self, rows: slice, device: torch.device) -> Tensor:
        return from_blocks(rows, self.shape[0], self.chunk_rows, self._chunk).to(device)

    def _chunk(self, index: int) -> Tensor:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        rows = min(self.chunk_rows, self.shape[0] - index * self.chunk_rows)
        offset = self.start + index * (self.chunk_rows * row_bytes + _CHUNK_OVERHEAD)
        chunk = self.read_chunk(offset, rows * row_bytes)
        return torch.frombuffer(chunk, dtype=self.dtype).view(rows, *self.shape[1:])


def parse_header(
    version: int, length: int, text: bytes, read_chunk: ReadChunk
) -> tuple[dict[str, Any], dict[str, SavedTensor]]:
    """Return the header and its tensors, which are not read yet.

    Raises ``ValueError`` or a similar built-in error if no writer would produce the header.
    """
    if version > VERSION:
        raise CheckpointError(
            f"it was written by a newer version of layerwise (file format {version}; this one "
            f"reads up to {VERSION}). Upgrade layerwise."
        )
    if version < 1:
        raise ValueError(f"there is no file format {version}")
    if limits.is_too_deep(text):
        raise ValueError(f"its header is nested more than {limits.MAX_NESTING} levels deep")
    header = json.loads(text.decode())
    tensors, offset = {}, _HEADER_START + len(text) + len(_AFTER_HEADER)
    for entry in header.pop("tensors"):
        shape, chunk_rows = tuple(entry["shape"]), entry["chunk_rows"]
        if not _is_possible(shape, chunk_rows, length):
            raise ValueError(f"{entry['name']} has an impossible shape")
        tensor = SavedTensor(shape, DTYPES[entry["dtype"]], chunk_rows, offset, read_chunk)
        tensors[entry["name"]], offset = tensor, tensor.end
    if offset + _CLOSING_BYTES != length:
        raise ValueError("its tensors do not add up to its length")
    return header, tensors


def _is_possible(shape: tuple[Any, ...], chunk_rows: Any, length: int) -> bool:
    return (
        1 <= len(shape) <= MAX_TENSOR_AXES
        and all(type(size) is int and 0 < size < length for size in (*shape, chunk_rows))
        and (chunk_rows == 1 or chunk_rows * math.prod(shape[1:]) <= limits.MAX_CHUNK_ELEMENTS)
    )


class Reader:
    """A reader of the file that starts at the current position of a seekable ``stream``."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._start = stream, stream.tell()
        prefix = stream.read(_HEADER_START)
        if not _MAGIC.startswith(prefix[: len(_MAGIC)]):
            raise CheckpointError(_why_foreign(prefix))
        if len(prefix) < _HEADER_START:
            raise CheckpointError(f"it is cut off after {len(prefix)} bytes.")
        fields = _FIELDS.unpack_from(prefix, len(_MAGIC))
        self._version, self._length, self._header_bytes = fields[1::2]
        if isinstance(stream, gzip.GzipFile):  # Check this before decompressing the header.
            limits.require_plausible_compression(self._header_bytes, _size(stream.fileobj))

    def verify(self) -> None:
        """Raise if the file is cut off or its checksum does not match."""
        self._stream.seek(self._start)
        checksum, seen, tail = hashlib.sha256(), 0, b""
        hashed = self._length - _CLOSING_BYTES
        while seen < hashed and (block := self._stream.read(min(2**20, hashed - seen))):
            checksum.update(block)
            seen, tail = seen + len(block), block
        closing = self._stream.read(_CLOSING_BYTES)
        if closing == _closing(checksum.digest()):
            if isinstance(self._stream, gzip.GzipFile):
                self._stream.read(1)  # gzip compares its own checksum only on reaching the end.
            return
        seen += len(closing)
        if seen < self._length and not (tail + closing).endswith(_AFTER_DIGEST):
            raise CheckpointError(f"it is cut off: it has {seen:,} of its {self._length:,} bytes.")
        raise CheckpointError(BAD_CHECKSUM)

    def contents(self) -> tuple[dict[str, Any], dict[str, SavedTensor]]:
        """Return the header and its tensors, which are read from the stream on demand."""
        if self._header_bytes > min(self._length, limits.MAX_HEADER_BYTES):
            raise ValueError("its header is too long")
        self._stream.seek(self._start + _HEADER_START + self._header_bytes)
        if not self._stream.read(1):  # Check that the header is complete before allocating it.
            raise EOFError
        self._stream.seek(self._start + _HEADER_START)
        text = self._stream.read(self._header_bytes)
        return parse_header(self._version, self._length, text, self._read_chunk)

    def skip_to_end(self) -> None:
        self._stream.seek(self._start + self._length)

    def _read_chunk(self, offset: int, size: int) -> bytearray:
        self._stream.seek(self._start + offset + _CHUNK_FIELDS.size)
        return bytearray(self._stream.read(size))


def _size(file: Any) -> int:
    """Return the size of an open file, and keep its position."""
    position = file.tell()
    file.seek(0, io.SEEK_END)
    size = int(file.tell())
    file.seek(position)
    return size


def is_own(prefix: bytes) -> bool:
    """Return whether ``prefix`` starts a model or progress file."""
    return prefix.startswith(_MAGIC)


def is_other_pickle(prefix: bytes) -> bool:
    """Return whether ``prefix`` may start a pickle that this package did not write."""
    is_ours = _MAGIC.startswith(prefix) or b"layerwise." in prefix[:_HEADER_START]
    return prefix.startswith((b"\x80", b"c", b"(")) and not is_ours


def _why_foreign(prefix: bytes) -> str:
    if b"layerwise.models" in prefix:
        return "it was written by pickle.dump. Open it with layerwise.load or pickle.load."
    if is_other_pickle(prefix):
        return "it is not a layerwise file but some other pickle, or its first bytes are damaged."
    return "it is not a layerwise file, or its first bytes are damaged."
