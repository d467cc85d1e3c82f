"""What old theanets scripts call: ``Experiment``, the long paths, and helpers for sequences."""

from types import SimpleNamespace

from ..models import CLASSES, Model
from .experiment import Experiment as Experiment
from .sequences import Text, batches

Network = Model

# A model finds its axes of time or space from its layers, so one class serves every path.
feedforward = SimpleNamespace(**CLASSES, Network=Network)
convolution = SimpleNamespace(**CLASSES)
recurrent = SimpleNamespace(**CLASSES, Text=Text, batches=batches)
graph = SimpleNamespace(Network=Network)
main = SimpleNamespace(Experiment=Experiment)
