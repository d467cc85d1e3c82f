"""Finds the model file inside what ``pickle.dump`` wrote, and runs nothing from it."""

import io
from typing import IO

from ..core.errors import CheckpointError
from ..theanets.opcodes import Opcodes, Span
from . import container

_ROOTS = b"layerwise.models", b"layerwise.compat.experiment"


def is_dumped(prefix: bytes) -> bool:
    """Return whether ``prefix`` starts a pickle of a model, or of an ``Experiment``."""
    return not container.is_own(prefix) and any(root in prefix for root in _ROOTS)


def model_file(stream: IO[bytes]) -> tuple[IO[bytes], int]:
    """Return a stream at the start of the file, and the position at which the pickle ends."""
    spans = [argument for _, argument in Opcodes(stream) if isinstance(argument, Span)]
    end = stream.tell()
    found = [span for span in spans if container.is_own(_bytes(stream, span, limit=256))]
    if len(found) != 1:
        raise CheckpointError(f"it is a pickle of {len(found)} models. Open it with pickle.load.")
    if found[0].decode is not bytes:
        return io.BytesIO(_bytes(stream, found[0])), end
    stream.seek(found[0].start)
    return stream, end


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
