"""Reads and writes the command's arrays: ``FILE.h5:dataset``, ``FILE.npz:name``, ``FILE.npy``."""

import contextlib
import functools
import math
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.lib import format as npy

from ..checkpoint.atomic import Destination
from ..core.errors import CheckpointError, ConfigurationError, DataError
from ..system import host

SUFFIXES = ".h5", ".hdf5", ".hdf", ".npy", ".npz"
_NAMED = re.compile(r"(.*?\.(?:h5|hdf5|hdf|npz|npy)):(.*)", re.IGNORECASE | re.DOTALL)
_MAX_LISTED = 30


@dataclass(frozen=True)
class Address:
    """A file, and the name of an array in it if it holds several."""

    path: Path
    name: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Split ``FILE:name``. A colon may also follow a drive's letter, or be in either name."""
        text = os.path.expanduser(text)
        for end in [len(text), *(match.start() for match in re.finditer(":", text))]:
            if os.path.isfile(text[:end]):
                return cls(Path(text[:end]), text[end + 1 :] or None)
        match = _NAMED.fullmatch(text)
        return cls(Path(match[1]), match[2] or None) if match else cls(Path(text))

    def overwrites(self, source: "Address", array: Any = None) -> bool:
        """Return whether writing here would replace ``source``, from which ``array`` was read."""
        is_hdf5 = isinstance(array, h5py.Dataset)  # An external link can lead to another file.
        files = [source.path, Path(array.file.filename)] if is_hdf5 else [source.path]
        if not (self.path.exists() and any(x.exists() and x.samefile(self.path) for x in files)):
            return False
        if not (self.name and is_hdf5):
            return not self.name or source.name in (None, self.name)
        with h5py.File(self.path) as file:  # Links give one dataset several names.
            return bool(file.get(self.name) == array)


def read(address: Address, stack: contextlib.ExitStack) -> Any:
    """Open an array until ``stack`` closes. Only an ``.npz`` member is read into memory."""
    if address.path.is_dir():
        raise DataError(f"{address.path} is a folder.")
    if not address.path.is_file():
        raise DataError(f"there is no file {address.path}.")
    if not getattr(array := _opened(address, stack), "shape", None):
        raise DataError(f"{address.name or 'what'} in {address.path} is no array of rows.")
    return array


def read_input(text: str, outputs: Sequence[Address], stack: contextlib.ExitStack) -> Any:
    """Open the array that ``text`` names, unless one of the outputs would overwrite it."""
    array = read(source := Address.parse(text), stack)
    for output in outputs:
        refuse_overwriting(output, source, array)
    return array


def refuse_overwriting(output: Address, source: Address, array: Any = None) -> None:
    if output.overwrites(source, array):
        raise ConfigurationError(
            f"the output would overwrite an input in {output.path}. Choose another."
        )


def _opened(address: Address, stack: contextlib.ExitStack) -> Any:
    path = address.path
    try:
        if h5py.is_hdf5(path):
            file = stack.enter_context(h5py.File(path))
            if address.name and isinstance(found := file.get(address.name), h5py.Dataset):
                return found
            names: list[str] = []
            file.visit(names.append)
            return file[_chosen(address, [x for x in names if isinstance(file[x], h5py.Dataset)])]
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            return stack.enter_context(loaded)[_chosen(address, loaded.files)]
    except DataError:
        raise
    except Exception as error:  # Each format has its own ways to be damaged.
        raise DataError(f"cannot read {path} as HDF5, .npz or .npy: {_reason(error)}") from error
    if address.name:
        raise DataError(f"{path} holds one array, without a name. Leave out :{address.name}.")
    return loaded


def _reason(error: Exception) -> str:
    if "object" in str(error).lower() and "pickled" not in str(error):
        return "it holds Python objects. Save text as array.astype(str)."
    if "pickle" in str(error):
        return "it is none of those. Give a table as TABLE, with --target to name its targets."
    return str(error)


def _chosen(address: Address, names: Sequence[str]) -> str:
    """Return the array's name that the address gives, or else the file's only one."""
    if address.name in names or (address.name is None and len(names) == 1):
        return address.name or names[0]
    listed = (
        ", ".join(names if len(names) <= _MAX_LISTED else [*names[:_MAX_LISTED], "..."]) or "none"
    )
    if address.name:
        raise DataError(f"{address.path} has no dataset {address.name!r}; it has {listed}.")
    raise DataError(f"{address.path} needs a dataset's name after a colon; it has {listed}.")


@contextlib.contextmanager
def writing(address: Address, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Any]:
    """Yield an array to fill. It is in a new file, which then replaces any old one."""
    suffix = address.path.suffix.lower()
    if suffix not in SUFFIXES or (suffix == ".npy") == bool(address.name):
        raise DataError(
            "the output must be FILE.npy, FILE.h5:dataset, FILE.npz:name or FILE.csv, not "
            f"{address.path}."
        )
    destination = Destination(address.path)
    with destination.replacing() as partial:
        if suffix == ".npy":
            with partial.open("wb") as file:
                yield _NpyRows(file, shape, dtype)
        else:
            into = _into_npz if suffix == ".npz" else _into_hdf5
            with into(destination.path, partial, str(address.name), shape, dtype) as array:
                yield array


class _NpyRows:
    """A ``.npy`` writer that takes rows in order. Unlike a mapping, it raises on a full disk."""

    def __init__(self, file: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._file, self.shape, self.dtype = file, shape, dtype
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(file, header)

    def __setitem__(self, rows: slice, values: Any) -> None:
        self._file.write(np.ascontiguousarray(values, self.dtype).tobytes())


@contextlib.contextmanager
def _into_npz(
    old: Path, new: Path, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[Any]:
    """Copy the other arrays of ``old`` to ``new``, and yield the array ``name`` there."""
    with zipfile.ZipFile(new, "w") as archive:
        create = functools.partial(archive.open, mode="w", force_zip64=True)
        try:
            if old.exists():
                with zipfile.ZipFile(old) as before:
                    for member in before.infolist():
                        if member.filename != f"{name}.npy":
                            with before.open(member) as source, create(member) as copy:
                                shutil.copyfileobj(source, copy)
        except zipfile.BadZipFile as error:
            raise CheckpointError(f"cannot add to {old}: {error}.") from error
        with create(f"{name}.npy") as file:
            yield _NpyRows(file, shape, dtype)


@contextlib.contextmanager
def _into_hdf5(
    old: Path, new: Path, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[Any]:
    """Copy ``old`` to ``new``, and yield a new dataset ``name`` there."""
    if old.exists() and not h5py.is_hdf5(old):
        raise CheckpointError(f"cannot add to {old}: it is not an HDF5 file.")
    if old.exists():
        shutil.copyfile(old, new)
    with new.open("r+b") as raw:  # HDF5 can crash if a write fails, so try the room first.
        size = raw.seek(0, os.SEEK_END)  # Where fallocate is emulated, it cannot append.
        host.reserve(raw, math.prod(shape) * (dtype.itemsize + 48 * (dtype.kind == "U")) + 2**16)
        raw.truncate(size)
    stored_dtype = h5py.string_dtype() if dtype.kind == "U" else dtype
    with h5py.File(new, "r+" if old.exists() else "w") as file:
        try:
            if isinstance(file.get(name), h5py.Dataset):
                del file[name]
            dataset = file.create_dataset(name, shape, stored_dtype)
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"cannot make the dataset {name!r} in {old}: {error}") from error
        yield dataset
