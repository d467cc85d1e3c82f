"""What old theanets scripts call: ``Experiment``, the long paths, and helpers for sequences."""

from types import SimpleNamespace

from ..models import Autoencoder, Classifier, Model, Regressor
from .experiment import Experiment
from .sequences import Text, batches

Network = Model

# A model finds its axes of time or space from its layers, so one class serves every path.
_MODELS = {"Autoencoder": Autoencoder, "Classifier": Classifier, "Regressor": Regressor}

feedforward = SimpleNamespace(**_MODELS, Network=Network)
convolution = SimpleNamespace(**_MODELS)
recurrent = SimpleNamespace(**_MODELS, Text=Text, batches=batches)
graph = SimpleNamespace(Network=Network)
main = SimpleNamespace(Experiment=Experiment)

__all__ = [
    "Experiment",
    "Network",
    "Text",
    "batches",
    "convolution",
    "feedforward",
    "graph",
    "main",
    "recurrent",
]
