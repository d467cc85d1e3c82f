"""Opens a saved model from a path or a stream, gzipped or not, ours or theanets'."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from ..core.errors import CheckpointError, ConfigurationError
from ..theanets import conversion
from . import container, dumped
from .contents import Saved

PathOrFile = str | os.PathLike[str] | IO[bytes]

_MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn any error in reading a file into a ``CheckpointError`` that names the file."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"cannot load {name}: {error}") from None
    except EOFError as error:
        raise CheckpointError(f"cannot load {name}: it is cut off.") from error
    except (gzip.BadGzipFile, zlib.error, *_MALFORMED) as error:
        raise CheckpointError(f"cannot load {name}: it is damaged ({error}).") from error
    except OSError as error:
        raise CheckpointError(f"cannot load {name}: {error.strerror or error}.") from error


@contextlib.contextmanager
def open_saved(
    source: PathOrFile,
    verify: bool = True,
    or_theanets: bool = False,
    theanets_version: str | None = None,
) -> Iterator[Saved]:
    """Open a model or progress file. Its tensors can be read until the context ends.

    ``verify`` compares the checksum first, and ``or_theanets`` also accepts theanets' pickles,
    and those that ``pickle.dump`` has made of our models.
    """
    is_path = isinstance(source, str | os.PathLike)
    if not is_path:
        require_binary(source, "read")
    with contextlib.ExitStack() as stack:
        with reading(source if is_path else getattr(source, "name", "the file")):
            stream = _byte_stream(source, stack)
            outer, end, subclass = stream, None, None
            if or_theanets and dumped.is_dumped(_peek(stream, 128)):
                stream, end, subclass = dumped.model_file(stream)
            is_old = or_theanets and container.is_other_pickle(_peek(stream, 128))
            reader = None if is_old else container.Reader(stream)
            if reader and verify:
                reader.verify()
            parts = reader.contents() if reader else conversion.contents(stream, theanets_version)
            saved = Saved(*parts)
            saved.model.subclass = saved.model.subclass or subclass
        yield saved
        if end is not None and outer is source:
            outer.seek(end)
        elif reader and stream is source:
            reader.skip_to_end()


def _peek(stream: IO[bytes], size: int) -> bytes:
    start = stream.tell()
    prefix = stream.read(size)
    stream.seek(start)
    return prefix


def _byte_stream(source: PathOrFile, stack: contextlib.ExitStack) -> IO[bytes]:
    """Return a seekable stream of the file's uncompressed bytes."""
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        source = stack.enter_context(path.open("rb"))
    if not source.seekable():  # The checksum needs a pass of its own.
        source = io.BytesIO(source.read())
    is_compressed = _peek(source, 2) == b"\x1f\x8b"
    return cast(IO[bytes], stack.enter_context(gzip.open(source))) if is_compressed else source


def require_binary(file: object, method: str) -> None:
    """Raise unless ``file`` is a binary file object that has ``method``."""
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise ConfigurationError(f"expected a path or a file opened in binary mode, not {file!r}.")
