"""The state of an update rule, kept from one training call to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from ..storage.store import Place, Store

_PREFIX = "state/"


@dataclass
class CarriedRule:
    """What a rule has learned in ``updates`` updates. Between calls, it lives at ``place``."""

    place: Place
    updates: int = 0
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def restore(self, stores: Mapping[str, Store]) -> int:
        """Fill a new stage's stores, and return the updates so far. Another rule starts anew."""
        names = {name for name in stores if name.startswith(_PREFIX)}
        if names != self.tensors.keys():
            return 0
        for name, tensor in self.tensors.items():
            stores[name].fill(Store(tensor))
        return self.updates

    def keep(self, stores: Mapping[str, Store], updates: int) -> None:
        """Copy the rule's state out of a stage that ends."""
        self.updates, self.tensors = updates, {}
        for name, store in stores.items():
            if name.startswith(_PREFIX):
                self.tensors[name] = self.place.zeros(store.shape, store.dtype)
                Store(self.tensors[name], self.place).fill(store)
