"""How much room there is: on the device, in host memory and on disk."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import devices, host
from ..errors import ConfigurationError, MemoryBudgetError
from ..network.state import ModelState
from ..options.groups import Memory
from ..storage.store import IN_MEMORY, Place, nbytes
from ..units import format_bytes
from .layout import DEVICE, DISK

# The rest is for the caller's data, and for the page cache that keeps scratch files fast.
_SHARE_OF_HOST = 0.8


@dataclass(frozen=True, kw_only=True)
class Resources:
    device: torch.device
    budget_bytes: int
    is_budget_given: bool
    host_bytes: int
    scratch_dir: Path

    @classmethod
    def survey(
        cls, model: ModelState, options: Memory, held_bytes: int | None = None
    ) -> "Resources":
        """``held_bytes`` of the device are ours to rearrange: by default, the weights."""
        device = model.device
        if held_bytes is None:
            held_bytes = model.network.bytes_in(Place(device))
        ceiling = devices.context_bytes(device) + devices.free_bytes(device) + held_bytes
        given = options.memory_budget or model.memory_budget or host.UNLIMITED
        return cls(
            device=device,
            budget_bytes=min(given, ceiling),
            is_budget_given=given < ceiling,
            host_bytes=int(_SHARE_OF_HOST * host.free_bytes()) + model.network.bytes_in(IN_MEMORY),
            scratch_dir=options.scratch_dir or model.scratch_dir or Path(tempfile.gettempdir()),
        )

    @property
    def is_cpu(self) -> bool:
        return self.device == devices.HOST

    def place(self, home: str) -> Place:
        if home == DISK:
            return Place(folder=self.scratch_dir)
        return Place(self.device) if home == DEVICE else IN_MEMORY

    def disk_bytes(self, model: ModelState) -> int:
        """Free on the scratch disk, counting what the model's weights take there already."""
        params = model.network.params
        ours = sum(nbytes(param.values) for param in params if param.place == self.place(DISK))
        return shutil.disk_usage(self.scratch_dir).free + ours

    def require_disk(self, model: ModelState, what: object, size: int) -> None:
        if size and size > (free := self.disk_bytes(model)):
            raise ConfigurationError(
                f"{what} needs {format_bytes(size)} of disk in {self.scratch_dir}, which has "
                f"{format_bytes(free)} free. Free some, choose another scratch_dir, or raise "
                "memory_budget."
            )

    def refusal(self, what: object, needed: int, parts: str, remedy: str) -> MemoryBudgetError:
        limit = f"only {format_bytes(self.budget_bytes)} is free on {self.device}. Free some"
        if self.is_budget_given:
            limit = f"memory_budget is {format_bytes(self.budget_bytes)}. Raise it to {needed}"
        return MemoryBudgetError(
            f"{what} needs at least {format_bytes(needed)} ({parts}), but {limit}, or {remedy}.",
            needed,
        )
