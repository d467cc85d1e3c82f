"""The messages between the processes of one training call.

Each exchange starts with ``all_gather``, which carries plain values. Tensors move only right after
one, so a process that fails can send its cause in the next, and none is left waiting.
"""

import contextlib
import itertools
import json
import socket
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import devices, errors
from ..errors import ProcessError
from .rendezvous import groups, rank_and_size

_SLOT_BYTES = 512  # Most messages fit, and then take one trip.
_MAX_CAUSE_CHARACTERS = 2000
_calls = itertools.count(1)


class ProcessGroup:
    """Process 0 leads: it owns the progress file, the bars and the log.

    ``on_host`` and ``on_device`` count the processes that share this one's, itself included.
    """

    def __init__(self, is_wanted: bool = True) -> None:
        self.rank, self.size = rank_and_size() if is_wanted else (0, 1)
        self.is_single_process, self.is_main = self.size == 1, self.rank == 0
        self.on_host = self.on_device = 1
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._backend, self._device, self._call = "gloo", devices.HOST, ""

    def connect(self, device: torch.device) -> None:
        """NCCL carries the gradients if each process has a CUDA card to itself."""
        if self.is_single_process:
            return
        here = [socket.gethostname(), device.type, devices.identity(device)]
        number = self.from_main("the start of a training call", next(_calls))
        self._call, places = f" of call {number}", self.all_gather("the choice of devices", here)
        self.on_host = sum(place[0] == here[0] for place in places)
        self.on_device = places.count(here)
        is_own_card = device.type == "cuda" and self.on_device == 1 and dist.is_nccl_available()
        if all(self.all_gather("the choice of a back end", is_own_card)):
            self._backend, self._device = "nccl", device
            self.all_reduce(torch.zeros(1, device=device))  # Its buffers are there before the plan.

    def all_gather(self, topic: str, value: Any = None) -> list[Any]:
        """Each process's plain value. Raises what another process brought in place of one."""
        if self.is_single_process:
            return [value]
        topic += self._call
        messages = self._exchange_json({"at": topic, "value": value})
        for rank, message in enumerate(messages):
            if "cause" in message:
                raise _mark_collective(_rebuild_error(rank, **message))
        for rank, message in enumerate(messages):
            if message["at"] != topic:
                text = (
                    f"process {self.rank} is at {topic}, but process {rank} at {message['at']}. "
                    "All must make the same training calls, and leave itertrain at the same epoch."
                )
                raise _mark_collective(ProcessError(text))
        return [message["value"] for message in messages]

    def from_main(self, topic: str, value: Any) -> Any:
        """The value of process 0."""
        return self.all_gather(topic, value if self.is_main else None)[0]

    @contextlib.contextmanager
    def propagating_errors(self) -> Iterator[None]:
        """An error in here is raised on the other processes too, at their next meeting."""
        try:
            yield
        except GeneratorExit:  # The garbage collector closes a run at another moment in each.
            raise
        except BaseException as error:
            if not (self.is_single_process or is_collective_error(error)):
                self.report_failure(**_describe_error(_mark_collective(error)))
            raise

    def report_failure(self, cause: str, **details: Any) -> None:
        if not self.is_single_process:
            with contextlib.suppress(ProcessError):
                self._exchange_json({"cause": cause[:_MAX_CAUSE_CHARACTERS], **details})

    def _exchange_json(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """As JSON, so that nothing from the network is unpickled."""
        text = json.dumps(message, default=str).encode()
        framed = (len(text).to_bytes(8, "little") + text).ljust(_SLOT_BYTES)
        texts = self._exchange_bytes(framed[:_SLOT_BYTES], [_SLOT_BYTES] * self.size)
        ends = [8 + int.from_bytes(start[:8], "little") for start in texts]
        if max(ends) > _SLOT_BYTES:
            sizes = [max(0, end - _SLOT_BYTES) for end in ends]
            rests = self._exchange_bytes(framed[_SLOT_BYTES:], sizes)
            texts = [start + rest for start, rest in zip(texts, rests, strict=True)]
        return [json.loads(text[8:]) for text in texts]

    def _exchange_bytes(self, mine: bytes, sizes: Sequence[int]) -> list[bytearray]:
        """From each process to each, so that a broken connection tells whose it was."""
        parts = [bytearray(mine if rank == self.rank else n) for rank, n in enumerate(sizes)]
        requests: list[tuple[int, Any]] = []
        with self.aborting_on_error():
            for rank in self._others:
                for post, part in (dist.irecv, parts[rank]), (dist.isend, parts[self.rank]):
                    if part:
                        tensor = torch.frombuffer(part, dtype=torch.uint8)
                        with _talking_to(f"process {rank}"):
                            requests.append((rank, post(tensor, rank, groups.of("gloo"))))
            while requests:
                with _talking_to(f"process {requests[0][0]}"):
                    requests.pop(0)[1].wait()
        return parts

    @contextlib.contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        """The others are not at a meeting, so all that a failing process can do is hang up."""
        try:
            yield
        except BaseException as error:
            errors.drop_frames(_mark_collective(error))  # They hold the connections open.
            groups.abort()
            raise

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over the processes, with the same bits in each. It may overwrite ``values``."""
        total = values.to(self._device)
        with _talking_to("another process"):
            dist.all_reduce(total, group=groups.of(self._backend))
        return total

    def all_gather_rows(
        self, owned: Iterable[tuple[list[Tensor], Sequence[int], int]], dtype: torch.dtype
    ) -> list[Tensor]:
        """For each matrix, all processes' rows in their order.

        It takes this process's chunks, which it empties, each process's rows, and the width.
        """
        matrices, posts, group = [], [], groups.of(self._backend)
        for tag, (chunks, counts, width) in enumerate(owned, start=1):
            matrices.append(torch.empty((sum(counts), width), dtype=dtype, device=self._device))
            parts = matrices[-1].split(list(counts))
            _move(chunks, parts[self.rank])
            posts += [
                dist.P2POp(post, part, rank, group, tag)
                for rank in self._others
                for post, part in ((dist.irecv, parts[rank]), (dist.isend, parts[self.rank]))
                if len(part)
            ]
        with _talking_to("another process"):
            for request in dist.batch_isend_irecv(posts) if posts else ():
                request.wait()
        return matrices

    def broadcast(self, values: Tensor) -> None:
        """Overwrite a tensor in host memory with that of process 0."""
        with _talking_to("another process"):
            dist.broadcast(values, 0, groups.of("gloo"))


def _move(chunks: list[Tensor], destination: Tensor) -> None:
    for chunk, rows in zip(chunks, destination.split(list(map(len, chunks))), strict=True):
        rows.copy_(chunk)
    chunks.clear()


@contextlib.contextmanager
def _talking_to(whom: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise ProcessError(
            f"lost contact with {whom}, which has ended or cannot be reached. Start the processes "
            f"again; with resume=True they go on. ({reason})"
        ) from error


def is_collective_error(error: BaseException) -> bool:
    """Such an error, met at a meeting or in a transfer, leaves this process's run whole."""
    return "_is_collective" in vars(error)


def _mark_collective(error: BaseException) -> BaseException:
    vars(error)["_is_collective"] = True
    return error


def _describe_error(error: BaseException) -> dict[str, Any]:
    if not isinstance(error, errors.Error):
        return {"cause": f"it raised {error!r}."}
    needed = vars(error).get("needed_bytes")
    return {"cause": str(error), "kind": type(error).__name__, "needed": needed}


def _rebuild_error(rank: int, cause: str, kind: str = "", needed: int | None = None) -> Exception:
    """One of our own errors keeps its class, so that all processes take the same ``except``."""
    message = f"process {rank} stopped: {cause}"
    if needed is not None:
        return errors.MemoryBudgetError(message, needed)
    kinds: list[type[Exception]] = [*errors.Error.__subclasses__(), errors.MismatchError]
    return {each.__name__: each for each in kinds}.get(kind, ProcessError)(message)
