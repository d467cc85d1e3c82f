"""All that a stage allocates, and its release on every way out."""

import logging
import math
import sys
import traceback
from collections import Counter
from functools import partial
from types import TracebackType

import torch

from .. import devices
from ..network.parameters import Parameter
from ..network.state import ModelState
from ..optim.kernels import Kernel
from ..optim.updater import Updater
from ..storage.gradient import AutogradGradient, DenseGradient, FactoredGradient, Gradient
from ..storage.store import Store, nbytes
from ..units import format_bytes
from .plan import Choices
from .stages import Stage

logger = logging.getLogger("layerwise")


class Workspace:
    """A stage's scope: its head, gradients, optimizer state and best weights.

    Leaving it frees each store by name, so it depends neither on the garbage collector nor on
    who else still refers to the workspace.
    """

    def __init__(
        self, model: ModelState, stage: Stage, call: int, choices: Choices, kernel: Kernel
    ) -> None:
        self.model = model
        self.stage = stage
        self.choices = choices
        self.network = stage.network(model, call)
        self.gradients: dict[Parameter, Gradient] = {}
        self._kernel = kernel
        self._head = [] if stage.is_last else self.network.layers[-1].params
        self._best: dict[Parameter, Store] = {}
        self._owned: list[tuple[str, Store]] = []

    def __enter__(self) -> "Workspace":
        self._callers_error = sys.exc_info()[1]
        self._log_start()
        try:
            self._allocate_all()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # While the caller holds an exception, its frames would hold tiles and activations.
        _clear_frames(error, self._callers_error)
        self.clear_gradients()
        self.gradients.clear()
        freed: Counter[str] = Counter()
        while self._owned:
            purpose, store = self._owned.pop(0)
            freed[purpose] += nbytes(store)
            store.free()
        devices.empty_cache(self.model.device)
        parts = ", ".join(f"{purpose} {format_bytes(size)}" for purpose, size in freed.items())
        logger.info("%s: freed %s", self.stage, parts or "its buffers")

    def _allocate_all(self) -> None:
        device, params = self.model.device, self.network.params
        self.model.network.evict(device, keep=set(params))
        for param in params:
            store = param.move(device)
            if param in self._head:
                self._owned.append(("head", store))
            elif self.stage.options.stopping.keep_best:
                self._best[param] = self._allocate("best weights", devices.HOST, store.shape)
            self.gradients[param] = self._gradient(param)
        self.updater = Updater(
            self.gradients,
            self.stage.options,
            self._kernel,
            self.choices.tile_elements,
            device,
            allocate=partial(self._allocate, "optimizer state", device),
        )

    def _allocate(self, purpose: str, device: torch.device, shape: tuple[int, ...]) -> Store:
        store = Store.zeros(shape, self.model.dtype, device)
        self._owned.append((purpose, store))
        return store

    def _gradient(self, param: Parameter) -> Gradient:
        if not param.is_matrix:
            return AutogradGradient(param.store)
        if param.name not in self.choices.dense_gradients:
            return FactoredGradient()
        store = self._allocate("gradient buffers", self.model.device, param.values.shape)
        return DenseGradient(store, self.model.device, self.choices.tile_elements)

    def _log_start(self) -> None:
        names = [layer.name for layer in self.network.layers[1:]]
        if self._head:
            names[-1] = "a temporary head"
        size = sum(math.prod(param.shape) for param in self.network.params)
        rule = self.stage.options.rule
        logger.info(
            "%s: training %s (%s parameters) with %s",
            self.stage,
            ", ".join(names),
            f"{size:,}",
            rule,
        )

    def clear_gradients(self) -> None:
        for gradient in self.gradients.values():
            gradient.clear()

    def keep_as_best(self) -> None:
        for param, best in self._best.items():
            best.fill(param.store)

    def exchange_with_best(self) -> None:
        """Put the best weights in the model and the latest aside; a second call undoes it."""
        for param, best in self._best.items():
            param.store.exchange(best)

    def stores(self, with_spare: bool) -> dict[str, Store]:
        """What a progress file holds beside the model. The spare weights are those put aside."""
        stores = {f"head/{param.name}": param.store for param in self._head}
        stores |= {f"state/{name}": store for name, store in self.updater.state().items()}
        if with_spare:
            stores |= {f"spare/{param.name}": store for param, store in self._best.items()}
        return stores


def _clear_frames(error: BaseException | None, callers_error: BaseException | None) -> None:
    """Of ``error`` and of those that led to it, short of one that the caller was handling."""
    while error is not None and error is not callers_error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
