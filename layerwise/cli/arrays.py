"""Arrays that the command line names: ``FILE.h5:dataset``, ``FILE.npz:name`` or ``FILE.npy``."""

import contextlib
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

from .. import host
from ..errors import CheckpointError, DataError
from ..files.atomic import Destination

_HDF5_SUFFIXES = ".h5", ".hdf5", ".hdf"
_NAMED = re.compile(r"(.*?\.(?:h5|hdf5|hdf|npz|npy)):(.*)", re.IGNORECASE | re.DOTALL)
_MAX_LISTED = 30


@dataclass(frozen=True)
class Address:
    path: Path
    name: str | None

    @classmethod
    def parse(cls, text: str) -> "Address":
        """A colon may also follow a drive's letter, or be part of either name."""
        text = os.path.expanduser(text)
        for end in [len(text), *(match.start() for match in re.finditer(":", text))]:
            if os.path.isfile(text[:end]):
                return cls(Path(text[:end]), text[end + 1 :] or None)
        match = _NAMED.fullmatch(text)
        return cls(Path(match[1]), match[2] or None) if match else cls(Path(text), None)

    def overwrites(self, source: "Address", array: Any = None) -> bool:
        """Whether writing here would replace ``source``, from which ``array`` was read."""
        files = [
            source.path,
            *([Path(array.file.filename)] if isinstance(array, h5py.Dataset) else []),
        ]
        if not (self.path.exists() and any(x.exists() and x.samefile(self.path) for x in files)):
            return False
        if not (self.name and isinstance(array, h5py.Dataset)):
            return not self.name or source.name in (None, self.name)
        with h5py.File(self.path) as file:  # Links give one dataset several names.
            return bool(file.get(self.name) == array)


def read(address: Address, stack: contextlib.ExitStack) -> Any:
    """Only an ``.npz`` member is read into memory."""
    if not address.path.is_file():
        raise DataError(
            f"{address.path} is a folder."
            if address.path.is_dir()
            else f"there is no file {address.path}."
        )
    if not getattr(array := _opened(address, stack), "shape", None):
        raise DataError(f"{address.name or 'what'} in {address.path} is no array of rows.")
    return array


def _opened(address: Address, stack: contextlib.ExitStack) -> Any:
    path = address.path
    try:
        if h5py.is_hdf5(path):
            file, names = stack.enter_context(h5py.File(path)), []
            if address.name and isinstance(found := file.get(address.name), h5py.Dataset):
                return found
            file.visititems(
                lambda name, x: names.append(name) if isinstance(x, h5py.Dataset) else None
            )
            return file[_chosen(address, names)]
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
        return "it is none of those. Save a table as numpy.save('x.npy', frame.to_numpy())."
    return str(error)


def _chosen(address: Address, names: Sequence[str]) -> str:
    if address.name in names or (address.name is None and len(names) == 1):
        return address.name or names[0]
    listed = ", ".join(names[:_MAX_LISTED]) + ", ..." * (len(names) > _MAX_LISTED) or "none"
    wanted = (
        f"has no dataset {address.name!r}"
        if address.name
        else "needs a dataset's name after a colon"
    )
    raise DataError(f"{address.path} {wanted}; it has {listed}.")


@contextlib.contextmanager
def writing(address: Address, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Any]:
    """An array to fill. It is made in a new file, which then takes the place of any old one."""
    suffix = address.path.suffix.lower()
    if suffix not in (".npy", ".npz", *_HDF5_SUFFIXES) or (suffix == ".npy") == bool(address.name):
        raise DataError(
            f"the output must be FILE.npy, FILE.h5:dataset or FILE.npz:name, not {address.path}."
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
    """Takes rows in their order. Unlike a mapped file, a full disk then gives an error."""

    def __init__(self, file: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._file, self.shape, self.dtype = file, shape, dtype
        header = {
            "descr": np.lib.format.dtype_to_descr(dtype),
            "fortran_order": False,
            "shape": shape,
        }
        np.lib.format.write_array_header_1_0(file, header)

    def __setitem__(self, rows: slice, values: Any) -> None:
        self._file.write(np.ascontiguousarray(values, self.dtype).tobytes())


@contextlib.contextmanager
def _into_npz(
    old: Path, new: Path, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[Any]:
    with zipfile.ZipFile(new, "w") as archive:
        try:
            with zipfile.ZipFile(old) if old.exists() else contextlib.nullcontext() as before:
                for member in before.infolist() if before else ():
                    if before and member.filename != f"{name}.npy":
                        with (
                            before.open(member) as source,
                            archive.open(member, "w", force_zip64=True) as copy,
                        ):
                            shutil.copyfileobj(source, copy)
        except zipfile.BadZipFile as error:
            raise CheckpointError(f"cannot add to {old}: {error}.") from error
        with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
            yield _NpyRows(file, shape, dtype)


@contextlib.contextmanager
def _into_hdf5(
    old: Path, new: Path, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[Any]:
    if old.exists() and not h5py.is_hdf5(old):
        raise CheckpointError(f"cannot add to {old}: it is not an HDF5 file.")
    if old.exists():
        shutil.copyfile(old, new)
    with new.open("ab") as raw:  # HDF5 can crash if a write fails, so try the room first.
        size = raw.tell()
        host.reserve(raw, math.prod(shape) * (dtype.itemsize + 48 * (dtype.kind == "U")) + 2**16)
        raw.truncate(size)
    with h5py.File(new, "r+" if old.exists() else "w") as file:
        try:
            if isinstance(file.get(name), h5py.Dataset):
                del file[name]
            dataset = file.create_dataset(
                name, shape, h5py.string_dtype() if dtype.kind == "U" else dtype
            )
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"cannot make the dataset {name!r} in {old}: {error}") from error
        yield dataset
