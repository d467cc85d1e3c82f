"""Converts a model to a ``torch.fx.GraphModule``, whose code calls only torch."""

from typing import Any

import torch
from torch import fx

from ..core.errors import ConfigurationError
from ..network.shapes import Shape, describe, fits, fixed
from ..network.specs import MAX_WIDTH, checked_shape
from ..network.state import ModelState
from ..options import checks
from ..preprocess.scaling import Scale
from .forms import Builder


def row_shape(model: ModelState, given: object) -> Shape:
    """Return the checked shape of one input row: ``given``, or by default the model's own.

    ``given`` may fix an open axis, or add the time axis that a dense net takes too.
    """
    patterns = model.network.input_patterns
    shape: Shape | None = checks.checked("input_shape", given, checks.optional(checked_shape))
    shape = shape or patterns[0]
    if not any(fits(tuple(size or MAX_WIDTH + 1 for size in shape), each) for each in patterns):
        raise ConfigurationError(
            f"input_shape is {shape}, but the model reads {describe(patterns[0])}."
        )
    return shape


def to_torch(model: ModelState, shape: Shape) -> fx.GraphModule:
    """Return a copy of the model on the CPU, scaling included, for rows of ``shape``."""
    model.network.require_unchanged_modules()
    network = model.network.subgraph(model.network.outputs)
    shapes: dict[str, Shape] = {name: x.output_shape for name, x in network.by_output.items()}
    if None not in shape:
        shapes.update(network.shapes(fixed(shape)))
    builder = Builder(network.layers, {name for layer in network.layers for name in layer.inputs})
    x: Any = builder.tracer.create_proxy("placeholder", "x", (), {})
    # Scaling is done in float64, since a mean may be large beside the spread.
    if scale := model.preprocessor.input_scale:
        mean, spread = _constants(builder, "inputs", scale)
        scaled = (x - mean) / spread
        if scale.limit:
            limit = torch.full((len(scale.mean),), scale.limit, dtype=torch.float64)
            limit = builder.constant("inputs", "limit", limit)
            inside = scaled.minimum(limit).maximum(-limit)
            scaled = inside + scaled.sign() * (scaled - inside).abs().log1p()
        x = scaled.to(model.dtype) if scale.needs_float64 else scaled.type_as(x)
    values = {network.layers[0].out: x}
    for layer in network.layers[1:]:
        inputs = [values[name] for name in layer.inputs]
        pre, values[layer.out] = builder.layer(layer, inputs, shapes[layer.inputs[0]])
        values[layer.pre or ""] = pre
    y = values[network.outputs[0]]
    if scale := model.preprocessor.target_scale:
        mean, spread = _constants(builder, "targets", scale)
        y = y * spread + mean if scale.needs_float64 else (y * spread + mean).type_as(y)
    builder.graph.output(y.node)
    return fx.GraphModule(builder.root, builder.graph, model.kind).eval()


def _constants(builder: Builder, owner: str, scale: Scale) -> list[Any]:
    parts = {"mean": scale.mean, "spread": scale.spread}
    return [builder.constant(owner, name, torch.tensor(x)) for name, x in parts.items()]
