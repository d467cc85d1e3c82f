"""Writes a model as ONNX, a torch.export program or safetensors. Files are written atomically."""

import contextlib
import json
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..checkpoint.atomic import Destination
from ..core.errors import ConfigurationError, extra, warn
from ..core.serialization import to_plain
from ..core.units import format_bytes
from ..network.parameters import bytes_of
from ..network.shapes import Shape
from ..network.state import ModelState
from .graph import to_torch
from .inputs import input_width

_MAX_ONNX_BYTES = 2**31 - 2**24  # Protocol Buffers' limit, less room for the graph.
SUFFIXES = ".onnx", ".pt2", ".safetensors"


def save_onnx(model: ModelState, path: str | os.PathLike[str], shape: Shape) -> None:
    """Write an ONNX file for rows of ``shape``. The batch axis and open axes stay dynamic."""
    for package in "onnx", "onnxscript":
        extra(package, "onnx")
    if (size := bytes_of(model.network.used_params)) > _MAX_ONNX_BYTES:
        raise ConfigurationError(
            f"the model takes {format_bytes(size)}, but ONNX holds under 2 GiB. Use safetensors."
        )
    destination = Destination(path)
    destination.check()
    module, example = to_torch(model, shape), _example(model, shape)
    if model.dtype == torch.float64:
        warn(
            "onnxruntime lacks many float64 operators. For a float32 file, load the weights into "
            "a float32 model with the same layers, and export that."
        )
    try:
        with _quietly():
            program = torch.onnx.export(
                module,
                (example,),
                dynamic_shapes=_open_axes(shape),
                input_names=["x"],
                output_names=["y"],
                optimize=False,
                verbose=False,
            )
            assert program is not None
            if None in shape:
                _forget_lengths(program.model.graph, model.network.layers[-1].output_shape)
            program.optimize()
    except torch.onnx.OnnxExporterError as error:
        raise _refusal(" to ONNX", error.__cause__ or error, shape) from error
    program.model.metadata_props.update(_metadata(model))
    with destination.writing() as file:
        file.write(program.model_proto.SerializeToString())


def save_program(model: ModelState, path: str | os.PathLike[str], shape: Shape) -> None:
    """Write a file for ``torch.export.load``. The batch axis and open axes stay dynamic."""
    (destination := Destination(path)).check()
    module, example = to_torch(model, shape).requires_grad_(False), _example(model, shape)
    try:
        with _quietly():
            program = torch.export.export(module, (example,), dynamic_shapes=_open_axes(shape))
    except Exception as error:  # The exporter has many kinds, with no common base.
        raise _refusal("", error, shape) from error
    with destination.replacing() as partial, partial.open("wb") as file, _quietly():
        torch.export.save(program, file, extra_files=_metadata(model))


def _open_axes(shape: Shape) -> tuple[dict[int, Any]]:
    free = [0, *(axis for axis, size in enumerate(shape, start=1) if size is None)]
    return (dict.fromkeys(free, torch.export.Dim.DYNAMIC),)


def _refusal(to: str, error: BaseException, shape: Shape) -> ConfigurationError:
    reason = str(error).strip().partition("\n")[0]
    advice = " Fix its length with input_shape, or upgrade torch." if None in shape else ""
    return ConfigurationError(f"torch cannot export this model{to} ({reason}).{advice}")


def _forget_lengths(graph: Any, output_shape: Shape) -> None:
    """Clear the inferred shapes in an ONNX graph.

    Above a recurrent layer the exporter records the example's length, and would build on it.
    """
    for value in (value for node in graph for value in node.outputs):
        if value not in graph.outputs:
            value.shape = None
        elif None in output_shape:
            value.shape = type(value.shape)([value.shape[0], *output_shape])


def _example(model: ModelState, shape: Shape) -> torch.Tensor:
    """Return a dummy batch for the exporter to trace."""
    network = model.network
    length = max(network.some_input_shape(1)[:-1], default=1)
    # torch would fix an axis whose length comes down to 1.
    length = max(network.some_input_shape(4 * length + 1)[:-1], default=5)
    sizes = [*(size or length for size in shape[:-1]), input_width(model)]
    has_embedding = any(layer.spec.form == "embedding" for layer in network.layers)
    lacks_last_axis = has_embedding or network.layers[0].spec.shape[-1:] == (None,)
    sizes = sizes[:-1] if lacks_last_axis and sizes[-1] == 1 else sizes
    dtype = torch.int64 if network.vocabulary else model.dtype_of(network.layers[0].out)
    return torch.zeros((3, *sizes), dtype=dtype)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's remarks on its own workings, which a caller cannot act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def save_safetensors(model: ModelState, path: str | os.PathLike[str]) -> None:
    """Write the state dict of ``to_torch``, with the layers and names as metadata."""
    writer, destination = extra("safetensors.torch", "safetensors"), Destination(path)
    destination.check()
    module = to_torch(model, model.network.some_input_shape(1))  # Any length has the same tensors.
    tensors = {name: value.contiguous().clone() for name, value in module.state_dict().items()}
    with destination.writing() as file:
        file.write(writer.save(tensors, {"format": "pt", **_metadata(model)}))


def _metadata(model: ModelState) -> dict[str, str]:
    layers = [spec.as_dict() for spec in model.network.specs]
    classes = model.preprocessor.classes and model.preprocessor.classes.names
    described: dict[str, Any] = {
        "layers": layers,
        "columns": model.preprocessor.input_names,
        "classes": classes,
    }
    described |= {"window": to_plain(model.preprocessor.window), "metadata": model.plain_metadata()}
    return {name: json.dumps(value) for name, value in described.items() if value}
