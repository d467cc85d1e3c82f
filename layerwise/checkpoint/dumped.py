"""Finds the model file inside what ``pickle.dump`` wrote, and runs nothing from it."""

import io
import pickle
from collections.abc import Iterator
from typing import IO, Any

from ..core.errors import CheckpointError
from ..theanets.opcodes import Opcodes, Span
from . import container
from .contents import KINDS

_ROOTS = b"layerwise.models", b"layerwise.compat.experiment"


def is_dumped(prefix: bytes) -> bool:
    """Return whether ``prefix`` starts a pickle of a model, or of an ``Experiment``."""
    return not container.is_own(prefix) and any(root in prefix for root in _ROOTS)


def model_file(stream: IO[bytes]) -> tuple[IO[bytes], int, str | None]:
    """Return a stream at the start of the file, and the position at which the pickle ends.

    The third result is the name of the model's class, if that is one of the caller's.
    """
    opcodes = iter(Opcodes(stream))
    before: list[Span] = []
    subclass = _subclass(_globals(opcodes, before))
    spans = before + [argument for _, argument in opcodes if isinstance(argument, Span)]
    end = stream.tell()
    found = [span for span in spans if container.is_own(_bytes(stream, span, limit=256))]
    if len(found) != 1:
        raise CheckpointError(f"it is a pickle of {len(found)} models. Open it with pickle.load.")
    if found[0].decode is not bytes:
        return io.BytesIO(_bytes(stream, found[0])), end, subclass
    stream.seek(found[0].start)
    return stream, end, subclass


def _globals(opcodes: Iterator[tuple[bytes, Any]], spans: list[Span]) -> Iterator[list[str]]:
    """Yield the module and name of each global, and add the long arguments to ``spans``.

    A string that the pickle has used before is left out, as only its number is given again.
    """
    strings: list[str] = []
    for code, argument in opcodes:
        if isinstance(argument, Span):
            spans.append(argument)
        elif isinstance(argument, str):
            strings = [*strings[-1:], argument]
        elif code == pickle.GLOBAL:
            yield [x.decode(errors="replace") for x in argument if isinstance(x, bytes)]
        elif code == pickle.STACK_GLOBAL:
            yield strings
            strings = []


def _subclass(names: Iterator[list[str]]) -> str | None:
    """Return the name of the class that follows ``unpickled``, unless it is one of ours."""
    next((name for name in names if name[-1:] == ["unpickled"]), None)
    *module, name = next(names, None) or [""]
    return None if name in KINDS and module in ([], ["layerwise.models"]) else name


def _bytes(stream: IO[bytes], span: Span, limit: int | None = None) -> bytes:
    """Return the bytes that a span holds, or ``b""`` if it holds something else.

    Pickle protocols before 3 store bytes as Latin-1 text.
    """
    stream.seek(span.start)
    stored = stream.read(min(limit or span.length, span.length))
    try:
        # The limit may cut a two-byte UTF-8 character in half, so we drop a trailing lead byte.
        value = span.decode(stored.rstrip(b"\xc2\xc3") if limit else stored)
        return value.encode("latin-1") if isinstance(value, str) else bytes(memoryview(value))
    except (ValueError, TypeError):
        return b""
