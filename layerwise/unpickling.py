"""The two functions that ``pickle.load`` calls for a model or progress file.

Files name this module and these functions, so none of the three may ever be renamed.
"""

import hashlib

from .checkpoint import container
from .checkpoint.contents import Saved
from .checkpoint.opening import reading
from .core.errors import CheckpointError
from .models import Model, model_from_state

_NAME = "the pickled model"


class _Collector:
    """Receives a file's chunks. It hashes all of them, and keeps only the model's."""

    def __init__(self, version: int, length: int, header: bytes) -> None:
        opening = container.opening(version, length, header)
        self.checksum = hashlib.sha256(opening)
        self._offset = len(opening)
        chunks: dict[int, bytes] = {}  # A local, so that the lambda makes no cycle through self.
        self._chunks = chunks
        with reading(_NAME):
            self.header, self.tensors = container.parse_header(
                version, length, header, lambda offset, size: bytearray(chunks[offset])
            )
        self._model_end = max(
            tensor.end for name, tensor in self.tensors.items() if not name.startswith("run/")
        )

    def append(self, chunk: bytes) -> None:
        if self._offset < self._model_end:
            self._chunks[self._offset] = chunk
        for part in container.framed(chunk):
            self.checksum.update(part)
            self._offset += len(part)


def begin(version: int, length: int, header: bytes) -> _Collector:
    """Return the object to which the unpickler appends the file's chunks."""
    return _Collector(version, length, header)


def finish(collector: _Collector, digest: bytes) -> Model:
    """Compare the checksum, and return the model."""
    with reading(_NAME):
        if collector.checksum.digest() != digest:
            raise CheckpointError(container.BAD_CHECKSUM)
        saved = Saved(collector.header, collector.tensors)
    saved.model.require_plain_class()
    return model_from_state(saved.new_model("auto"))
