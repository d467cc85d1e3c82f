"""theanets' ``Experiment``: a model, with default options for training it."""

import inspect
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..checkpoint.opening import PathOrFile
from ..core.errors import ConfigurationError, DataError
from ..models import Model, load
from ..network.losses import OPTION_NAMES
from ..network.specs import modules_in, parse_layers
from ..theanets import old_names
from ..training.run import Losses

_MODEL_ARGUMENTS = {*inspect.signature(Model).parameters, *OPTION_NAMES}
_LOADING_ARGUMENTS = {"device", "memory_budget", "scratch_dir", "modules", "theanets_version"}
_LAYER_ARGUMENTS = {"hidden_activation", "output_activation", "activation", "tied_weights"}
_SAME_OPTION = {"epochs": "max_updates", "max_updates": "epochs"}


class Experiment:
    """A model with default options for training it, as in theanets.

    Give a model class with its arguments, a model, or the path of a saved one. Keywords that the
    model does not take become the defaults of ``train`` and ``itertrain``. The model is
    ``network``.
    """

    def __init__(self, network: Any, *args: Any, **keywords: Any) -> None:
        if isinstance(network, type) and issubclass(network, Model):
            self.network = _build_model(network, args, keywords)
        elif isinstance(network, str | os.PathLike) and not args:
            self.network = load(network, **_pop_all(keywords, _LOADING_ARGUMENTS))
        elif isinstance(network, Model) and not args:
            self.network = network
        else:
            raise ConfigurationError(
                "Experiment takes a model class and its arguments, or else only a model or the "
                f"path of a saved one, not {network!r}."
            )
        self._defaults = old_names.renamed(keywords)

    def train(
        self, train: Any = None, valid: Any = None, algo: Any = None, **options: Any
    ) -> Losses:
        """Train the model, and return the last training and validation losses.

        It takes the arguments of the model's ``train``, but ``algo`` may list several, which then
        run in turn.
        """
        data, algos, options = self._training_arguments(train, valid, algo, options)
        return [self.network.train(*data, each, **options) for each in algos][-1]

    run = train

    def itertrain(
        self, train: Any = None, valid: Any = None, algo: Any = None, **options: Any
    ) -> Iterator[Losses]:
        """Train as :meth:`train` does, but yield the losses after each epoch."""
        data, algos, options = self._training_arguments(train, valid, algo, options)
        for each in algos:
            yield from self.network.itertrain(*data, each, **options)

    def save(self, path_or_file: PathOrFile) -> None:
        """Write the model to a file."""
        self.network.save(path_or_file)

    def load(self, path_or_file: PathOrFile) -> Model:
        """Replace the model by the one in a file, on the same device, and return it."""
        old = self.network._state
        budget, folder = old.memory_budget, old.scratch_dir
        loader = type(self.network).load if old.subclass else load
        self.network = loader(path_or_file, old.device, budget, scratch_dir=folder)
        return self.network

    def _training_arguments(
        self, train: Any, valid: Any, algo: Any, given: dict[str, Any]
    ) -> tuple[tuple[Any, Any], list[Any], dict[str, Any]]:
        """Return the data, the algos and the options of a call, with the defaults filled in."""
        data = given.pop("train_set", train), given.pop("valid_set", valid)
        if data[0] is None:
            raise DataError("train needs training data.")
        given = old_names.renamed(given | ({} if algo is None else {"algo": algo}))
        kept = {k: v for k, v in self._defaults.items() if _SAME_OPTION.get(k) not in given}
        options = kept | given
        algos = options.pop("algo", None) or "rmsprop"
        algos = list(algos) if isinstance(algos, tuple | list) else str(algos).split()
        if len(algos) > 1 and options.get("resume"):
            raise ConfigurationError(
                "a progress file holds one run. To resume, train with each algo in a call of its "
                "own, each with its own save_progress."
            )
        return data, algos, options


def _pop_all(keywords: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: keywords.pop(name) for name in list(keywords) if name in names}


def _build_model(kind: type[Model], args: tuple[Any, ...], keywords: dict[str, Any]) -> Model:
    """Build a model, and remove the arguments that it takes from ``keywords``."""
    arguments, changes = _pop_all(keywords, _MODEL_ARGUMENTS), _pop_all(keywords, _LAYER_ARGUMENTS)
    layers = args[0] if args else arguments.pop("layers", None)
    return kind(_edit_layers(layers, kind, changes) if changes else layers, *args[1:], **arguments)


def _edit_layers(layers: Any, kind: type[Model], changes: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the layers with theanets' model-wide keywords applied.

    Activations apply to the layers that name none. ``tied_weights`` ties the upper half.
    """
    hidden = changes.get("hidden_activation") or changes.get("activation") or "relu"
    output = changes.get("output_activation") or kind._output_activation
    specs = parse_layers(old_names.layers(layers), *map(old_names.word, (output, hidden)))
    first_tied = len(specs) // 2 + 1 if changes.get("tied_weights") else len(specs)
    modules = {name: {"module": module} for name, module in modules_in(layers, specs).items()}
    return [
        (replace(spec, form="tied") if index >= first_tied else spec).as_dict()
        | modules.get(spec.name, {})
        for index, spec in enumerate(specs)
    ]
