"""Converts a theanets model to the header and tensors that one of our own files would have."""

from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.errors import CheckpointError
from ..storage.store import Readable, dtype_name
from .reader import OldLoss, read

VERSIONS = "0.6.0", "0.6.1", "0.6.2", "0.7.0", "0.7.1", "0.7.2", "0.7.3", "0.8", "0.8.0"
_DEFAULT_SEED = 13
_NOT_MATRICES = ".slope", ".intercept"


@dataclass(frozen=True)
class _Array:
    """A NumPy array as a ``Readable``, cast to ``dtype`` a tile at a time."""

    array: NDArray[Any]
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def read(self, rows: slice, device: torch.device) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.array[rows])).to(device, self.dtype)


def contents(
    stream: IO[bytes], version: str | None = None
) -> tuple[dict[str, Any], dict[str, Readable]]:
    """Read a pickle of theanets', and return a header and tensors as ``container.Reader`` does.

    ``version`` is that of the theanets that wrote it, if the caller has said so.
    """
    old = read(stream)
    for layer in old.layers:
        if "mut1" in (layer.get("form"), layer.get("worker")) and not old.is_from_0_8:
            layer["outer_bias"] = _has_outer_bias(layer["name"], version)
    is_double = any(array.itemsize == 8 for array in old.weights.values())
    dtype = torch.float64 if is_double else torch.float32
    model = {
        "kind": old.kind,
        "subclass": old.subclass,
        "layers": old.layers,
        "losses": [_loss(loss, {layer["name"] for layer in old.layers[1:]}) for loss in old.losses],
        "weighted": old.losses[0].weighted,
        "seed": _DEFAULT_SEED,
        "dtype": dtype_name(dtype),
        "standardize": False,
        "history": [],
    }
    tensors: dict[str, Readable] = {
        f"model/{name}": _Array(array.T if _is_matrix(name, array) else array, dtype)
        for name, array in old.weights.items()
    }
    return {"model": model, "run": None}, tensors


def _has_outer_bias(name: str, version: str | None) -> bool:
    if version is None:
        raise CheckpointError(
            f"its layer {name!r} is a mut1, which theanets 0.7.0 computed differently from later "
            "versions, and the file does not say which wrote it. Name the version, as in "
            "layerwise.load(path, theanets_version='0.7.3'), and save the result."
        )
    return version == "0.7.0"


def _is_matrix(name: str, array: NDArray[Any]) -> bool:
    return array.ndim == 2 and not name.endswith(_NOT_MATRICES)


def _loss(loss: OldLoss, layers: set[str]) -> dict[str, Any]:
    """Return the header's entry for a loss.

    One that cannot be rebuilt counts as a callable: the model predicts, but asks for a loss to
    train.
    """
    names = {"output_name": loss.output_name}
    if loss.mean_name and loss.covar_name:
        names = {"mean_name": loss.mean_name, "covar_name": loss.covar_name}
    is_known = all(name.partition(":")[0] in layers for name in names.values())
    if loss.is_custom or loss.name == "mmd" or loss.weight < 0 or not is_known:
        return {"name": loss.name, "is_custom": True}
    floor = {"covar_eps": loss.covar_eps} if loss.covar_eps else {}
    options = names | floor | {"weight": loss.weight}
    return {"name": loss.name, "is_custom": False, "options": options}
