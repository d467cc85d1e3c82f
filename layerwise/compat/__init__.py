"""What old theanets scripts call: ``Experiment``, theanets' submodules, and its helpers."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..core.errors import ConfigurationError
from ..models import CLASSES, Model
from .experiment import Experiment as Experiment
from .sequences import Text, batches
from .utilities import log as log
from .utilities import random_matrix, random_vector

Network = Model


def _module(name: str, **members: Any) -> ModuleType:
    """Create the module ``layerwise.<name>`` with these members, and make it importable."""
    module = sys.modules[f"layerwise.{name}"] = ModuleType(f"layerwise.{name}")
    vars(module).update(members, __spec__=ModuleSpec(module.__name__, None))
    return module


# A model finds its axes of time or space from its layers, so all modules share the same classes.
feedforward = _module("feedforward", **CLASSES, Network=Network)
convolution = _module("convolution", **CLASSES)
recurrent = _module("recurrent", **CLASSES, Text=Text, batches=batches)
graph = _module("graph", Network=Network)
main = _module("main", Experiment=Experiment)
util = _module(
    "util",
    FLOAT="float32",
    ConfigurationError=ConfigurationError,
    log=log,
    random_matrix=random_matrix,
    random_vector=random_vector,
)
