"""Limits that keep a damaged or malicious file from exhausting memory.

Each is far above real use. Saving obeys them too, so we never write a file that we would refuse.
The limits on layers and their sizes are those of any model, in ``network/specs.py``.
"""

import hashlib

import numpy as np

from ..core.errors import CheckpointError, MismatchError

MAX_HEADER_BYTES = 2**30
MAX_NESTING = 100
MAX_LOSSES = 1000
MAX_CHUNK_ELEMENTS = 2**22  # Unless the chunk is a single row.

# gzip can pack 1,000 bytes into one, and a byte of JSON can make 25 bytes of objects.
FREE_HEADER_BYTES = 2**22
HEADER_BYTES_PER_STORED_BYTE = 100

_BLOCK_BYTES = 2**18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])
_TO_BLANKS = b" \t\n\r" * 64


def is_too_deep(text: bytes) -> bool:
    """Return whether JSON nests too deeply. It is not parsed, as the parser could overflow."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = quotes = 0
    for start in range(0, len(unescaped), _BLOCK_BYTES):
        block = unescaped[start : start + _BLOCK_BYTES].translate(None, _NOT_STRUCTURE)
        if not block:
            continue
        marks = np.frombuffer(block, np.uint8)
        quotes_so_far = quotes + np.cumsum(marks == ord('"'))
        depths = depth + np.cumsum(_STEPS[marks] * (quotes_so_far % 2 == 0))
        if depths.max() > MAX_NESTING:
            return True
        depth, quotes = depths[-1], quotes_so_far[-1]
    return False


def require_plausible_compression(header_bytes: int, stored_bytes: int) -> None:
    """Raise if a gzipped file claims a far larger header than its size can account for."""
    if header_bytes > FREE_HEADER_BYTES + HEADER_BYTES_PER_STORED_BYTE * stored_bytes:
        raise CheckpointError(
            f"it is damaged or cut off: it claims a header of {header_bytes:,} bytes, but has only "
            f"{stored_bytes:,} compressed. If you trust it, gunzip it and load the result."
        )


def readable_header(text: bytes) -> bytes:
    """Return the header ``text``, padded so that it passes the compression check once gzipped.

    Raises if it is nested too deeply or is too long to be read back.
    """
    if is_too_deep(text):
        raise CheckpointError(
            f"the history is nested too deeply: a file may have {MAX_NESTING} levels. Remove what "
            "was added to it."
        )
    if len(text) > FREE_HEADER_BYTES:
        # Each blank holds two random bits, so the header cannot shrink by more than 68 times.
        text += hashlib.shake_128().digest(len(text) // 16).translate(_TO_BLANKS)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError("the history takes more than 1 GiB. Delete some of its rows.")
    return text


def require_few_losses(count: int) -> None:
    """Raise if a model has more losses than a file may hold."""
    if count > MAX_LOSSES:
        raise MismatchError(f"the model would have {count:,} losses; the limit is {MAX_LOSSES:,}.")
