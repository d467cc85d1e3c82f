"""The messages between the processes of one training call.

Each exchange starts with ``all_gather``, which carries JSON values, and tensors are sent only right
after it. So a process that fails can report its error in the next ``all_gather``, and no other
process is left waiting for it.
"""

import contextlib
import itertools
import json
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backend import devices
from ..core import errors
from ..core.errors import ProcessError
from .rendezvous import groups, rank_and_size

_SLOT_BYTES = 512  # Most messages fit in this size, and then need only one round trip.
_MAX_CAUSE_CHARACTERS = 2000
_SECONDS_AFTER_SIGNAL = 5.0  # How long a process that is about to end waits for the others.
_calls = itertools.count(1)


class ProcessGroup:
    """The processes of one training call, and the collectives between them.

    Process 0 is the main one: it owns the progress file, the bars and the log. ``on_host`` and
    ``on_device`` count the processes that share this one's host and device, itself included.
    """

    def __init__(self, is_wanted: bool = True) -> None:
        self.rank, self.size = rank_and_size() if is_wanted else (0, 1)
        self.is_single_process, self.is_main = self.size == 1, self.rank == 0
        self.on_host = self.on_device = 1
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._backend, self._device, self._call = "gloo", devices.HOST, ""
        self._waiting_since: float | None = None

    def connect(self, device: torch.device) -> None:
        """Find out which processes share a host or a device, and choose the back end.

        NCCL carries the gradients if each process has a CUDA device to itself.
        """
        if self.is_single_process:
            return
        here = [socket.gethostname(), device.type, devices.identity(device)]
        number = self.from_main("the start of a training call", next(_calls))
        self._call, places = f" of call {number}", self.all_gather("the choice of devices", here)
        self.on_host = sum(place[0] == here[0] for place in places)
        self.on_device = places.count(here)
        has_own_gpu = device.type == "cuda" and self.on_device == 1 and dist.is_nccl_available()
        if all(self.all_gather("the choice of a back end", has_own_gpu)):
            self._backend, self._device = "nccl", device
            self.all_reduce(torch.zeros(1, device=device))  # So the plan sees NCCL's buffers.

    def all_gather(self, topic: str, value: Any = None) -> list[Any]:
        """Return each process's JSON value.

        Raise if another process has failed, or is at a collective with another ``topic``.
        """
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
        """Return the value of process 0."""
        return self.all_gather(topic, value if self.is_main else None)[0]

    @contextlib.contextmanager
    def propagating_errors(self) -> Iterator[None]:
        """Raise this context's errors on the other processes too, at their next collective."""
        try:
            yield
        except GeneratorExit:  # Garbage collection happens at different times in each process.
            raise
        except BaseException as error:
            if not (self.is_single_process or is_collective_error(error)):
                is_urgent = not isinstance(error, Exception)  # Ctrl-C, or a handler's exit.
                self.report_failure(is_urgent=is_urgent, **_describe_error(_mark_collective(error)))
            raise

    def report_failure(self, cause: str, is_urgent: bool = False, **details: Any) -> None:
        """Send the others the cause of this process's failure, in place of its next message.

        With ``is_urgent``, we wait only a few seconds. Processes that have not received the message
        by then just see a lost connection.
        """
        if self.is_single_process:
            return
        limit = threading.Timer(_SECONDS_AFTER_SIGNAL, groups.cut)
        if is_urgent:
            limit.start()
        try:
            with contextlib.suppress(ProcessError):
                self._exchange_json({"cause": cause[:_MAX_CAUSE_CHARACTERS], **details})
        finally:
            limit.cancel()

    def end_long_wait(self) -> None:
        """Abort a wait for the others that has lasted a few seconds. Another thread calls this."""
        since = self._waiting_since
        if since is not None and time.monotonic() - since > _SECONDS_AFTER_SIGNAL:
            groups.cut()

    @contextlib.contextmanager
    def _talking_to(self, whom: str) -> Iterator[None]:
        """Note the time of a wait, and turn a failure of the transport into a ``ProcessError``."""
        self._waiting_since = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise ProcessError(
                f"lost contact with {whom}, which has ended or cannot be reached. Start the "
                f"processes again; with resume=True they go on. ({reason})"
            ) from error
        finally:
            self._waiting_since = None

    def _exchange_json(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """Return each process's message. They travel as JSON, so that nothing is unpickled."""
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
        """Return each process's bytes, of these ``sizes``.

        We use point-to-point messages, so that a failure shows which process was lost.
        """
        parts = [bytearray(mine if rank == self.rank else n) for rank, n in enumerate(sizes)]
        requests: list[tuple[int, Any]] = []
        with self.aborting_on_error():
            for rank in self._others:
                for post, part in (dist.irecv, parts[rank]), (dist.isend, parts[self.rank]):
                    if part:
                        tensor = torch.frombuffer(part, dtype=torch.uint8)
                        with self._talking_to(f"process {rank}"):
                            requests.append((rank, post(tensor, rank, groups.of("gloo"))))
            while requests:
                with self._talking_to(f"process {requests[0][0]}"):
                    requests.pop(0)[1].wait()
        return parts

    @contextlib.contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        """Close the connections if this context fails.

        The others are not at an ``all_gather``, so there is no other way to tell them.
        """
        try:
            yield
        except BaseException as error:
            errors.drop_frames(_mark_collective(error))  # Its frames keep the connections open.
            groups.abort()
            raise

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum over the processes, the same bits in each. May overwrite ``values``."""
        total = values.to(self._device)
        with self._talking_to("another process"):
            dist.all_reduce(total, group=groups.of(self._backend))
        return total

    def all_gather_rows(
        self, owned: Iterable[tuple[list[Tensor], Sequence[int], int]], dtype: torch.dtype
    ) -> list[Tensor]:
        """Return, for each matrix, the rows of all processes in the order of their ranks.

        ``owned`` gives for each matrix this process's list of chunks, which is emptied, each
        process's number of rows, and the width.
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
        with self._talking_to("another process"):
            for request in dist.batch_isend_irecv(posts) if posts else ():
                request.wait()
        return matrices

    def broadcast(self, values: Tensor) -> None:
        """Overwrite a tensor in host memory with that of process 0."""
        with self._talking_to("another process"):
            dist.broadcast(values, 0, groups.of("gloo"))


def _move(chunks: list[Tensor], destination: Tensor) -> None:
    """Copy the chunks into consecutive rows of ``destination``, and let go of them."""
    for chunk, rows in zip(chunks, destination.split(list(map(len, chunks))), strict=True):
        rows.copy_(chunk)
    chunks.clear()


def is_collective_error(error: BaseException) -> bool:
    """Return whether the error arose in a collective, which leaves this process's run valid."""
    return "_is_collective" in vars(error)


def _mark_collective(error: BaseException) -> BaseException:
    vars(error)["_is_collective"] = True
    return error


def _describe_error(error: BaseException) -> dict[str, Any]:
    """Return the JSON values from which ``_rebuild_error`` makes an error in another process."""
    if not isinstance(error, errors.Error):
        return {"cause": f"it raised {error!r}."}
    needed = vars(error).get("needed_bytes")
    return {"cause": str(error), "kind": type(error).__name__, "needed": needed}


def _rebuild_error(rank: int, cause: str, kind: str = "", needed: int | None = None) -> Exception:
    """Return the error to raise for the failure of process ``rank``.

    One of our own errors keeps its class, so that the same ``except`` catches it everywhere.
    """
    message = f"process {rank} stopped: {cause}"
    if needed is not None:
        return errors.MemoryBudgetError(message, needed)
    kinds: list[type[Exception]] = [*errors.Error.__subclasses__(), errors.MismatchError]
    return {each.__name__: each for each in kinds}.get(kind, ProcessError)(*message.split("\n"))
