"""Turns the command's flags for a table into ``layerwise.table``, and the library's words back."""

import re
import zipfile
from argparse import Namespace

import h5py

from ..core.errors import ConfigurationError
from ..data.sources.files.compression import first_bytes
from ..data.sources.files.opened import ARRAY_STARTS
from ..data.sources.files.table_file import TableFile, table
from ..preprocess import table as remedies
from . import arrays

_FLAGS = "target", "drop", "categories", "sep", "decimal", "na_values", "encoding", "sheet"
_KEYWORD = re.compile(rf"(?<= )({'|'.join(_FLAGS)}|weights)=(?: in layerwise\.table)?(?=[ .,])")
_REMEDIES = {
    remedies.NA_VALUES: "give --na-values",
    remedies.DECIMAL: "give --decimal",
    remedies.AS_CATEGORY: "name it in --categories",
}


def with_flags(message: str) -> str:
    """Return a message of the library's with the flags in place of Python's keywords."""
    for remedy, flag in _REMEDIES.items():
        message = message.replace(remedy, flag)
    return _KEYWORD.sub(lambda match: f"--{match[1].replace('_', '-')}", message)


def is_table(text: str) -> bool:
    """Return whether ``text`` names a table, which is any file that does not hold arrays."""
    address = arrays.Address.parse(text)
    path = address.path
    if address.name or path.suffix.lower() in arrays.SUFFIXES:
        return False
    if (start := first_bytes(path)).startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return not any(name.endswith(".npy") for name in archive.namelist())
    return not (start.startswith(ARRAY_STARTS) or h5py.is_hdf5(path))


def file_of(text: str, given: Namespace) -> TableFile:
    flags = {name: getattr(given, name, None) for name in (*_FLAGS, "weights")}
    flags["na_values"] = [mark for marks in given.na_values or () for mark in marks.split(",")]
    return table(text, **flags)


def refuse_flags(given: Namespace) -> None:
    """Raise if there are flags for a table, where the data is none."""
    for name in (name for name in _FLAGS if getattr(given, name, None) is not None):
        raise ConfigurationError(f"--{name.replace('_', '-')} is for a table, such as FILE.csv.")
