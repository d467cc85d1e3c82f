"""The training algorithms, one in each file. ``base.py`` says what an algorithm provides.

To add one, write its file and list it in ``ALGORITHMS``.
"""

from ..core.errors import ConfigurationError, unknown
from ..optim.rules import RULES
from . import layerwise, local, rbm, reconstruction, sample, whole
from .base import Algorithm

ALGORITHMS: dict[str, Algorithm] = {
    algorithm.name: algorithm
    for algorithm in (
        layerwise.Layerwise(),
        reconstruction.Reconstruction(),
        rbm.BoltzmannMachines(),
        local.Local(),
        sample.Sample(),
    )
}
"""The algorithms by their main names. ``WHOLE`` is not here, since it goes by a rule's name."""

WHOLE = whole.Whole()


def named(algo: str) -> Algorithm:
    """Return the algorithm for any spelling of ``algo``. The name of a rule gives ``WHOLE``."""
    known = {name: each for each in ALGORITHMS.values() for name in (each.name, *each.other_names)}
    known |= dict.fromkeys(RULES, WHOLE)
    if (name := str(algo).lower()) not in known:
        raise ConfigurationError(unknown("algo", algo, known))
    return known[name]
