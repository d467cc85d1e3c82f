"""Brings every process to where process 0 starts. Only that one needs the progress file."""

from collections.abc import Callable, Mapping

import numpy as np

from ..files.contents import Saved
from ..network.names import Names
from ..network.parameters import Parameter
from ..network.scaling import Scale, Scaling
from ..network.state import ModelState
from ..serialization import from_plain, to_plain
from ..storage.store import Place, Store
from ..team import Team
from ..training.exchange import align
from ..training.progress import Progress


class Handover:
    """``saved`` is the file that process 0 goes on from; ``progress`` is that file's, in all."""

    def __init__(self, team: Team, model: ModelState, saved: Saved | None) -> None:
        self._team, self._model, self._saved = team, model, saved
        self.progress = saved.run.progress if saved and saved.run else None
        plain = team.leaders("the progress file", to_plain(self.progress))
        if plain and not team.leads:
            self.progress = from_plain(Progress, plain)

    def load(self, place: Callable[[Parameter], Place]) -> None:
        """Give the model what the saved one has learned. Unmade weights are made in ``place``."""
        team, model = self._team, self._model
        if self._saved:
            self._saved.load_into(model, place)
        if not team.is_alone:
            history, names = team.leaders("the history", [model.history, to_plain(model.names)])
            model.history[:], model.names = history, from_plain(Names, names)
        self.share_scaling()
        self.share_weights(place)

    def share_scaling(self) -> None:
        if self._team.is_alone:
            return
        scales = vars(self._model.scaling).values()
        plain = [scale and [scale.mean.tolist(), scale.spread.tolist()] for scale in scales]
        taken = self._team.leaders("the scaling", plain)
        self._model.scaling = Scaling(*(pair and Scale(*map(np.array, pair)) for pair in taken))

    def share_weights(self, place: Callable[[Parameter], Place]) -> None:
        """Those that every process would draw from the same seed stay unmade."""
        if self._team.is_alone:
            return
        params = self._model.network.used_params
        recipes = self._team.gather("the weights", [param.recipe for param in params])
        stores = {
            param.name: param.store if param.place else param.move(place(param))
            for param, *found in zip(params, *recipes, strict=True)
            if None in found or len(set(found)) > 1
        }
        align(self._team, stores)

    def restore(self, stage_stores: Mapping[str, Store]) -> None:
        if self._saved:
            self._saved.restore(stage_stores)
        align(self._team, stage_stores)
