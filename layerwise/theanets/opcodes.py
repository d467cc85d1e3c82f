"""Splits a pickle of protocol 0 to 5 into opcodes and their arguments.

The standard library's readers allocate whatever length a file claims. Here a long string is
skipped, and represented by a ``Span`` until it is needed. So a false length costs no memory, and
neither do arrays that are never used.
"""

import codecs
import gzip
import pickle
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from ..core.errors import CheckpointError

SHORT_BYTES = 256
BLOCK_BYTES = 2**20

# We limit the number of opcodes, because one byte can create a 100-byte object, and gzip packs
# 1,000 such bytes into one. Theano's graphs have about one opcode for each compressed byte. A short
# string counts as several opcodes.
FREE_OPCODES = 500_000
OPCODES_PER_STORED_BYTE = 4
STRING_BYTES_PER_OPCODE = 16

Decode = Callable[[bytes], Any]


@dataclass(frozen=True, slots=True)
class Span:
    """A long argument, left in the file. ``decode`` is ``bytes`` if it is stored as it is."""

    start: int
    length: int
    decode: Decode


def _unquote(line: bytes) -> bytes:
    """Undo Python 2's ``repr`` of a string."""
    if len(line) < 2 or line[:1] not in (b"'", b'"') or line[-1] != line[0]:
        raise ValueError("a string lacks its quotes")
    # The codec only warns of an unknown escape.
    if re.search(rb"""\\[^'"nrtx]""", line.replace(b"\\\\", b"")):
        raise ValueError("a string has an unknown escape")
    return codecs.escape_decode(memoryview(line)[1:-1])[0]


def _utf8(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _decimal(line: bytes) -> int:
    return int(line.removesuffix(b"L"))


_U1, _U2, _U4, _U8 = (struct.Struct(f"<{code}") for code in "BHIQ")

_NUMBERS = {
    pickle.BININT: struct.Struct("<i"),
    pickle.BINFLOAT: struct.Struct(">d"),
    pickle.FRAME: _U8,
    **dict.fromkeys((pickle.PROTO, pickle.BININT1, pickle.BINGET, pickle.BINPUT, pickle.EXT1), _U1),
    **dict.fromkeys((pickle.BININT2, pickle.EXT2), _U2),
    **dict.fromkeys((pickle.LONG_BINGET, pickle.LONG_BINPUT, pickle.EXT4), _U4),
}
_COUNTED: dict[bytes, tuple[struct.Struct, Decode]] = {
    pickle.SHORT_BINSTRING: (_U1, bytes),
    pickle.BINSTRING: (_U4, bytes),
    pickle.SHORT_BINBYTES: (_U1, bytes),
    pickle.BINBYTES: (_U4, bytes),
    pickle.BINBYTES8: (_U8, bytes),
    pickle.BYTEARRAY8: (_U8, bytes),
    pickle.SHORT_BINUNICODE: (_U1, _utf8),
    pickle.BINUNICODE: (_U4, _utf8),
    pickle.BINUNICODE8: (_U8, _utf8),
    pickle.LONG1: (_U1, pickle.decode_long),
    pickle.LONG4: (_U4, pickle.decode_long),
}
_LINES: dict[bytes, Decode] = {
    **dict.fromkeys((pickle.INT, pickle.LONG, pickle.GET, pickle.PUT), _decimal),
    pickle.FLOAT: float,
    pickle.STRING: _unquote,
    pickle.UNICODE: lambda line: line.decode("raw-unicode-escape"),
    pickle.PERSID: bytes,
}


class Opcodes:
    """An iterable of (opcode, argument) pairs, from the position of ``stream`` up to STOP.

    A bad argument raises ``ValueError``.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._take = stream, partial(take, stream)
        self.count = 0

    def __iter__(self) -> Iterator[tuple[bytes, Any]]:
        allowed = FREE_OPCODES
        while (code := self._take(1)) != pickle.STOP:
            self.count += 1
            if self.count > allowed:
                allowed = self._allowance()
            yield code, self._argument(code)

    def _allowance(self) -> int:
        """Return how many opcodes the stored bytes so far allow, or raise if there were more."""
        packed = self._stream.fileobj if isinstance(self._stream, gzip.GzipFile) else None
        stored: Any = packed or self._stream
        allowed = FREE_OPCODES + OPCODES_PER_STORED_BYTE * int(stored.tell())
        if self.count > allowed:
            raise CheckpointError(
                "it unpacks to far more objects than a model of its size holds. If you trust it, "
                "gunzip it and load the result."
            )
        return allowed

    def _argument(self, code: bytes) -> Any:
        if number := _NUMBERS.get(code):
            return number.unpack(self._take(number.size))[0]
        if code in _COUNTED:
            return self._counted(*_COUNTED[code])
        if code in _LINES:
            return self._line(_LINES[code])
        if code in (pickle.GLOBAL, pickle.INST):
            return self._line(bytes), self._line(bytes)
        return None

    def _counted(self, counter: struct.Struct, decode: Decode) -> Any:
        """Read an argument that follows its length."""
        (length,) = counter.unpack(self._take(counter.size))
        if length <= SHORT_BYTES:
            self.count += length // STRING_BYTES_PER_OPCODE
            return decode(self._take(length))
        span = Span(self._stream.tell(), length, decode)
        for done in range(0, length, BLOCK_BYTES):
            self._take(min(BLOCK_BYTES, length - done))
        return span

    def _line(self, decode: Decode) -> Any:
        """Read an argument that ends at a newline."""
        part = self._stream.readline(SHORT_BYTES + 1)
        if part.endswith(b"\n"):
            self.count += len(part) // STRING_BYTES_PER_OPCODE
            return decode(part[:-1])
        start = self._stream.tell() - len(part)
        while not part.endswith(b"\n"):
            if not (part := self._stream.readline(BLOCK_BYTES)):
                raise _cut_off()
        return Span(start, self._stream.tell() - 1 - start, decode)


def take(stream: IO[bytes], length: int) -> bytes:
    """Read exactly ``length`` bytes, or raise."""
    data = stream.read(length)
    if len(data) < length:
        raise _cut_off()
    return data


def _cut_off() -> CheckpointError:
    return CheckpointError("it is cut off, or a length in it is damaged. Use another copy.")
