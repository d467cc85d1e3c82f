"""Layerwise pretraining of wide networks on small cards and laptops."""

from .errors import (
    CheckpointError,
    ConfigurationError,
    DataError,
    DivergenceError,
    Error,
    MemoryBudgetError,
    TrainingWarning,
)
from .models import Classifier, Regressor, load

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Classifier",
    "ConfigurationError",
    "DataError",
    "DivergenceError",
    "Error",
    "MemoryBudgetError",
    "Regressor",
    "TrainingWarning",
    "load",
]
