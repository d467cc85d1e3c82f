"""Opens a file as the bytes that it holds, unpacking them if its first bytes call for that."""

import contextlib
import gzip
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....core.errors import DataError, Error, extra


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        if not path.exists():
            raise DataError(f"there is no file {path}.")
        kind = "a folder" if path.is_dir() else "a pipe or a device, which can be read only once"
        raise DataError(f"{path} is {kind}. Give the table as one file.")
    with reading(path, "a table"), path.open("rb") as file:
        return file.read(10)


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn a reader's error into a ``DataError``. Each format has its own ways to be damaged."""
    try:
        yield
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        advice = "" if isinstance(error, PermissionError) else " Save or copy it again."
        cause = str(error).rstrip(".")
        raise DataError(f"cannot read {path} as {kind}: {cause}.{advice}") from error


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    start = first_bytes(path)
    for pattern, opener in _OPENERS.items():
        if re.match(pattern, start, re.DOTALL):
            with reading(path, "a compressed table"), opener(path) as stream:
                yield io.BufferedReader(stream)
            return
    with reading(path, "a table"), path.open("rb") as file:
        yield file


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [x for x in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", x)]
        if len(names) != 1:
            raise DataError(f"{path} is an archive of {len(names)} files. Unpack it, and give one.")
        return archive.open(names[0])


def _open_xz(path: Path) -> Any:
    import lzma  # Some builds of Python lack it.

    return lzma.open(path)


def _open_with_arrow(codec: str) -> Any:
    def opener(path: Path) -> Any:
        pa = extra("pyarrow", "tables")

        return pa.CompressedInputStream(path.open("rb"), codec)

    return opener


_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": _open_with_arrow("bz2"),
    rb"\x28\xb5\x2f\xfd": _open_with_arrow("zstd"),
    rb"\xfd7zXZ": _open_xz,
    rb"PK\x03\x04": _open_zip,
}
