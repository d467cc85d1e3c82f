"""Damaged copies of the files in ``tests/fixtures``. A seed and a number name each one."""

import copy
import functools
import gzip
import hashlib
import json
import pickle
import random
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

from layerwise.checkpoint import container

DATA = Path(__file__).parents[1] / "tests/fixtures"
_NEED_CODE = "dumped", "module", "conv1d"  # These hold a class or a module of the caller's.
OWN = sorted(file for file in DATA.glob("formats/*/*.pkl*") if file.stem not in _NEED_CODE)
THEANETS = sorted(DATA.glob("theanets/pickles/*.pkl*"))
PROGRESS = [file for file in OWN if file.name in ("progress.pkl", "finished.pkl")]

# Harmless if it runs, and seen by an audit hook.
CALL = b"cbuiltins\nexec\n(Vpass\ntR0"
ODD_VALUES = [
    *(None, True, False, "", "x", "hid1", "out:pre", "float32", "lstm", "Classifier", "\ud800"),
    *(0, 1, 2, 7, -1, 1000, 2**26, 2**31, 2**63, -(2**63), 10**400),
    *(0.0, 0.5, -0.5, 1e308, float("inf"), float("nan")),
    *([], [0], [[]], [2**26] * 8, [1] * 1000, {}, {"x": 1}, [{}]),
]
_OPENING_BYTES = len(container.opening(1, 0, b""))
_CLOSING_BYTES = 37


@dataclass(frozen=True)
class Case:
    family: str
    description: str
    content: bytes
    is_resumable: bool = False


@functools.cache
def unpacked(file):
    content = file.read_bytes()
    return gzip.decompress(content) if file.suffix == ".gz" else content


def split(content):
    """A file's version, its header as JSON text, and its chunks."""
    start = _OPENING_BYTES - 2
    _, version, _, _, _, size = struct.unpack("<ci2sqcQ", content[start - 24 : start])
    return version, content[start : start + size], content[_OPENING_BYTES + size : -_CLOSING_BYTES]


def sealed(version, text, chunks):
    """The file of these parts, with the right length and checksum."""
    length = _OPENING_BYTES + len(text) + len(chunks) + _CLOSING_BYTES
    body = container.opening(version, length, text) + chunks
    digest = pickle.SHORT_BINBYTES + b"\x20" + hashlib.sha256(body).digest()
    return body + digest + pickle.TUPLE2 + pickle.REDUCE + pickle.STOP


def garbled(content, draw):
    """What was done to the bytes, and the result."""
    at = draw.randrange(len(content))
    if draw.random() < 0.2:  # The fields at both ends say the most.
        at = draw.randrange(-40, 100) % len(content)
    span, source = draw.choice([1, 2, 8, 64, 512]), draw.randrange(len(content))
    edits = {
        "cut": (len(content), b""),
        "bit flipped": (1, bytes([content[at] ^ 1 << draw.randrange(8)])),
        "noise": (span, draw.randbytes(span)),
        "zeros": (span, bytes(span)),
        "huge length": (8, struct.pack("<Q", 2 ** draw.randint(20, 64) - 1)),
        "bytes dropped": (span, b""),
        "bytes repeated": (0, content[source : source + span]),
        "call inserted": (0, CALL),
    }
    name, (removed, inserted) = draw.choice(list(edits.items()))
    return f"{name} at {at}", content[:at] + inserted + content[at + removed :]


def with_bad_bytes(family, file, draw):
    whole = unpacked(file)
    while True:
        packing = draw.choice(["plain", "plain", "then gzipped", "in the gzip stream"])
        source = gzip.compress(whole, 1, mtime=0) if packing == "in the gzip stream" else whole
        edit, content = garbled(source, draw)
        if packing == "then gzipped":
            content = gzip.compress(content, 1, mtime=0)
        if not _still_holds(content, whole):
            return Case(family, f"{file.relative_to(DATA)}: {edit}, {packing}", content)


def _still_holds(content, whole):
    """Some edits change only gzip's time stamp, or only add bytes after the model."""
    try:
        stream = zlib.decompressobj(wbits=31)
        found = stream.decompress(content, len(whole) + 1)
        return found.startswith(whole) and (stream.eof or len(found) > len(whole))
    except zlib.error:
        return content.startswith(whole)


def _slots(value, path=()):
    """Every place in a header: its path, and what holds it."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key), value
            yield from _slots(value[key], (*path, key))


def with_forged_header(file, draw):
    version, text, chunks = split(unpacked(file))
    header = json.loads(text)
    parts = {}  # Or the long tables would get nearly all the edits.
    for path, holder in _slots(header):
        part = path[:1] if path[0] == "tensors" or len(path) < 3 else path[:2]
        parts.setdefault(part, []).append((path, holder))
    weights = [4 if part == ("run", "progress") else 1 for part in parts]
    path, holder = draw.choice(draw.choices(list(parts.values()), weights)[0])
    key, chance = path[-1], draw.random()
    if chance < 0.15:
        edit = "removed"
        del holder[key]
    elif chance < 0.2 and isinstance(holder, list):
        edit = "repeated"
        holder[key:key] = [holder[key]] * draw.choice([1, 2, 1100])
    else:
        # A value of the right type gets past more checks.
        alike = [value for value in ODD_VALUES if type(value) is type(holder[key])]
        holder[key] = copy.deepcopy(draw.choice(alike if chance < 0.6 else ODD_VALUES))
        edit = f"= {holder[key]!a:.40}"
    content = sealed(version, json.dumps(header).encode(), chunks)
    return Case(
        "forged header",
        f"{file.relative_to(DATA)}: {'.'.join(map(str, path))} {edit}",
        gzip.compress(content, 1, mtime=0) if draw.random() < 0.25 else content,
        is_resumable=file in PROGRESS,
    )


def case(seed, number):
    draw = random.Random(f"{seed} {number}")
    if number % 3 == 0:
        return with_bad_bytes("own format", draw.choice(OWN), draw)
    if number % 3 == 1:
        return with_bad_bytes("theanets", draw.choice(THEANETS), draw)
    return with_forged_header(draw.choice(OWN), draw)
