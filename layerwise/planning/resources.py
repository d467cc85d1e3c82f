"""Finds out how much room there is on the device, in host memory and on disk."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import devices, host
from ..distributed.group import ProcessGroup
from ..errors import ConfigurationError, MemoryBudgetError
from ..network.state import ModelState
from ..options.groups import Memory
from ..storage.store import DISK, HOST, IN_MEMORY, Place, Store, nbytes
from ..units import format_bytes

# The rest is for the caller's data, and for the page cache that keeps scratch files fast.
_SHARE_OF_HOST = 0.8


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The memory and disk space that a plan may use."""

    device: torch.device
    budget_bytes: int
    is_budget_given: bool
    host_bytes: int
    scratch_dir: Path
    held_on_disk: int

    @classmethod
    def survey(
        cls,
        model: ModelState,
        options: Memory,
        stage_stores: Iterable[Store] = (),
        group: ProcessGroup | None = None,
    ) -> "Resources":
        """Measure what is available now.

        What the weights and ``stage_stores`` take counts as free, since a plan may move them.
        Without a budget, the processes of a ``group`` take equal parts of what they share.
        """
        device, held = model.device, Counter[Place]()
        for store in (*stage_stores, *(p.store for p in model.network.used_params if p.place)):
            held[store.place] += nbytes(store)
        given = options.memory_budget or model.memory_budget or host.UNLIMITED
        on_host, on_device = (group.on_host, group.on_device) if group else (1, 1)
        free = devices.free_bytes(device) // (on_device if given == host.UNLIMITED else 1)
        ceiling = devices.context_bytes(device) + free + held[Place(device)]
        folder = host.scratch_folder(options.scratch_dir, model.scratch_dir)
        return cls(
            device=device,
            budget_bytes=min(given, ceiling),
            is_budget_given=given < ceiling,
            host_bytes=int(_SHARE_OF_HOST * host.free_bytes() / on_host) + held[IN_MEMORY],
            scratch_dir=folder,
            held_on_disk=held[Place(folder=folder)],
        )

    @property
    def is_cpu(self) -> bool:
        return self.device == devices.HOST

    def offload_location(self, host_bytes: int) -> str:
        """Return where to offload something that would bring the host's load to ``host_bytes``."""
        return DISK if self.is_cpu or host_bytes > self.host_bytes else HOST

    def place(self, location: str) -> Place:
        return Place.named(location, self.device, self.scratch_dir)

    def disk_bytes(self) -> int:
        """Return the room in the scratch folder, counting what the model holds there as free."""
        try:
            return shutil.disk_usage(self.scratch_dir).free + self.held_on_disk
        except OSError as error:
            raise ConfigurationError(
                f"scratch_dir {self.scratch_dir} cannot be used: {error.strerror}. Choose another."
            ) from error

    def has_disk(self, size: int) -> bool:
        return os.access(self.scratch_dir, os.W_OK) and size <= self.disk_bytes()

    def require_disk(self, what: object, size: int) -> None:
        """Raise if the scratch folder has no room for ``size`` bytes."""
        if size and size > (free := self.disk_bytes()):
            raise ConfigurationError(
                f"{what} needs {format_bytes(size)} of disk in {self.scratch_dir}, which has "
                f"{format_bytes(free)} free. Free some, choose another scratch_dir, or raise "
                "memory_budget."
            )

    def refusal(self, what: object, needed: int, parts: str, remedy: str) -> MemoryBudgetError:
        """Return the error which says that ``what`` does not fit the budget."""
        limit = f"only {format_bytes(self.budget_bytes)} is free on {self.device}. Free some"
        if self.is_budget_given:
            limit = f"memory_budget is {format_bytes(self.budget_bytes)}. Raise it to {needed}"
        return MemoryBudgetError(
            f"{what} needs at least {format_bytes(needed)} ({parts}), but {limit}, or {remedy}.",
            needed,
        )
