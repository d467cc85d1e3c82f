"""Layerwise pretraining of wide networks on small cards and laptops."""

from .compat import Experiment, Network, convolution, feedforward, graph, main, recurrent
from .datasets.subsets import rows
from .errors import (
    CheckpointError,
    ConfigurationError,
    DataError,
    DivergenceError,
    Error,
    MemoryBudgetError,
    ProcessError,
    TrainingWarning,
)
from .models import Autoencoder, Classifier, Regressor, load
from .optim.optimizer import Optimizer

__version__ = "0.1.0"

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
    "Network",
    "Optimizer",
    "ProcessError",
    "Regressor",
    "TrainingWarning",
    "convolution",
    "feedforward",
    "graph",
    "load",
    "main",
    "recurrent",
    "rows",
]
