"""Layerwise pretraining of wide networks on small cards and laptops."""

import importlib
from types import ModuleType

from .compat import Experiment, Network, convolution, feedforward, graph, log, main, recurrent, util
from .core.errors import (
    CheckpointError,
    ConfigurationError,
    DataError,
    DivergenceError,
    Error,
    MemoryBudgetError,
    MissingExtraError,
    ProcessError,
    TrainingWarning,
)
from .core.version import __version__
from .data.sources.files.table_file import table
from .data.sources.recordings import recordings
from .data.sources.subsets import rows, windows
from .models import Autoencoder, Classifier, Regressor, load
from .optim.dropin.optimizer import Optimizer

__all__ = [
    "Autoencoder",
    "CheckpointError",
    "Classifier",
    "ConfigurationError",
    "DataError",
    "DivergenceError",
    "Error",
    "Experiment",
    "MemoryBudgetError",
    "MissingExtraError",
    "Network",
    "Optimizer",
    "ProcessError",
    "Regressor",
    "TrainingWarning",
    "__version__",
    "convolution",
    "feedforward",
    "graph",
    "load",
    "log",
    "main",
    "recordings",
    "recurrent",
    "rows",
    "table",
    "util",
    "windows",
]


def __getattr__(name: str) -> ModuleType:
    """Import ``plots`` and ``sklearn`` at their first use, because they need extras."""
    if name not in ("plots", "sklearn"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
