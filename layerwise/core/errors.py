"""Exceptions and warnings. Each says what was given, why it cannot work and what to do."""

import difflib
import importlib
import inspect
import traceback
import warnings
from collections.abc import Iterable
from types import ModuleType

from .units import printable


class Error(Exception):
    """The base of every error that layerwise raises. Each argument is a line of its message."""

    def __str__(self) -> str:
        return "\n".join(map(printable, self.args))


class ConfigurationError(Error, ValueError):
    """A layer, an option or a combination of them cannot work."""


class DataError(Error, ValueError):
    """The data does not fit the model, or holds a value that cannot be used."""


class MemoryBudgetError(Error):
    """The job does not fit. ``needed_bytes`` is the smallest budget that would do."""

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class CheckpointError(Error):
    """A model or progress file cannot be written or read."""


class MismatchError(CheckpointError, ConfigurationError):
    """A valid file belongs to another model or run: either the file or the call is wrong."""


class DivergenceError(Error):
    """The loss or a gradient left the range of floating-point numbers."""


class ProcessError(Error):
    """Another process of the run has failed, has left, or cannot be reached."""


class MissingExtraError(Error, ImportError):
    """A feature needs a package that is not installed."""


class TrainingWarning(UserWarning):
    """Advice about a problem that does not stop the run."""


def warn(message: str) -> None:
    """Issue a ``TrainingWarning`` that points at the caller's line, not at one of ours."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("layerwise.", "contextlib")):
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), TrainingWarning, stacklevel=level)


def drop_frames(error: BaseException | None, up_to: BaseException | None = None) -> None:
    """Free the local variables in the tracebacks of ``error`` and of the errors that led to it.

    It stops at ``up_to``, which keeps its variables.
    """
    while error is not None and error is not up_to:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def extra(module: str, name: str) -> ModuleType:
    """Import a module that the extra ``name`` installs, or raise ``MissingExtraError``."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'this needs an extra ({error}): pip install "layerwise[{name}]"'
        ) from error


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Return a message for an unknown ``name``. It suggests the nearest one, or lists them all."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:100].lower(), choices, n=1)
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}."
    return f"unknown {kind} {name!r}; {advice}"
