"""Finds out how much room there is on the device, in host memory and on disk."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..backend import device_memory, devices
from ..core.errors import ConfigurationError, MemoryBudgetError
from ..core.units import format_bytes
from ..distributed.group import ProcessGroup
from ..network.state import ModelState
from ..options.groups import Memory
from ..storage.store import DEVICE, DISK, HOST, IN_MEMORY, Place, Store, nbytes
from ..system import limits

# The share of the host's free memory that offloading may use. The rest is for the caller's data,
# and for the page cache that keeps scratch files fast.
_SHARE_OF_HOST = 0.8


@dataclass(frozen=True)
class Pool:
    """A limit that several ``locations`` draw on together."""

    name: str
    locations: frozenset[str]
    size: int
    remedy: str

    def load(self, loads: Mapping[str, int]) -> int:
        return sum(loads.get(location, 0) for location in self.locations)

    def refusal(self, what: object, needed: int) -> MemoryBudgetError:
        return MemoryBudgetError(
            f"{what} needs at least {format_bytes(needed)} of {self.name}, but only "
            f"{format_bytes(self.size)} is free. {self.remedy}",
            needed,
        )


def _pools(
    device: torch.device, folder: Path, free_memory: int, held: Mapping[str, int]
) -> Iterator[Pool]:
    """Yield the limits that offloaded stores count against too. ``held`` bytes count as free."""

    def pool(name: str, locations: set[str], free: int, remedy: str) -> Pool:
        return Pool(name, frozenset(locations), free + sum(held[x] for x in locations), remedy)

    in_memory = {HOST, DEVICE} if device_memory.uses_host_memory(device) else {HOST}
    if limits.is_in_memory(folder):
        remedy = f"The files in {folder} take memory too; choose a scratch_dir on a disk."
        yield pool("memory", in_memory | {DISK}, free_memory, remedy)
    elif DEVICE in in_memory and device != devices.HOST:
        remedy = f"The host and {device} have one memory; offload to 'disk'."
        yield pool("memory", in_memory, free_memory, remedy)
    if (addresses := limits.free_address_space()) < limits.UNLIMITED:
        remedy = "Raise ulimit -v, which counts scratch files too."
        yield pool("address space", in_memory | {DISK}, addresses, remedy)


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The memory and disk space that a plan may use."""

    device: torch.device
    budget_bytes: int
    is_budget_given: bool
    host_bytes: int
    scratch_dir: Path
    held_on_disk: int
    pools: tuple[Pool, ...]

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
        given = options.memory_budget or model.memory_budget or limits.UNLIMITED
        on_host, on_device = (group.on_host, group.on_device) if group else (1, 1)
        in_host = limits.free_bytes()
        free = in_host if device == devices.HOST else device_memory.free_bytes(device)
        free //= on_device if given == limits.UNLIMITED else 1
        ceiling = device_memory.context_bytes(device) + free + held[Place(device)]
        folder = limits.scratch_folder(options.scratch_dir, model.scratch_dir)
        on_disk = held[Place(folder=folder)]
        in_pool = in_host // (on_host if given == limits.UNLIMITED else 1)
        offloaded = 0 if device == devices.HOST else held[IN_MEMORY]
        loads = {DEVICE: held[Place(device)], HOST: offloaded, DISK: on_disk}
        return cls(
            device=device,
            budget_bytes=min(given, ceiling),
            is_budget_given=given < ceiling,
            host_bytes=int(_SHARE_OF_HOST * in_host / on_host) + held[IN_MEMORY],
            scratch_dir=folder,
            held_on_disk=on_disk,
            pools=tuple(_pools(device, folder, in_pool, loads)),
        )

    @property
    def is_cpu(self) -> bool:
        return self.device == devices.HOST

    def beside(self, peak_bytes: int) -> "Resources":
        """Return what is left for offloading once the device holds ``peak_bytes``."""
        left = [pool.size - pool.load({DEVICE: peak_bytes}) for pool in self.pools]
        return replace(self, host_bytes=min([self.host_bytes, *left]))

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
        for pool in self.pools:
            if pool.load({DISK: size}) > pool.size:
                raise pool.refusal(what, size)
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
