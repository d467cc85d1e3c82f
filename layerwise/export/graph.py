"""Converts a model to a ``torch.fx.GraphModule``, whose code calls only torch."""

from torch import fx

from ..core.errors import ConfigurationError
from ..network.shapes import Shape, describe, fits, fixed
from ..network.specs import MAX_WIDTH, checked_shape
from ..network.state import ModelState
from ..options import checks
from .forms import Builder
from .inputs import add_inputs, input_width, scale_constants


def row_shape(model: ModelState, given: object) -> Shape:
    """Return the checked shape of one input row: ``given``, or by default the model's own.

    ``given`` may fix an open axis, or add the time axis that a dense net takes too.
    """
    patterns = model.network.input_patterns
    shape: Shape | None = checks.checked("input_shape", given, checks.optional(checked_shape))
    shape = (*shape[:-1], patterns[0][-1]) if shape and shape[-1] == input_width(model) else shape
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
    values = {network.layers[0].out: add_inputs(builder, model)}
    for layer in network.layers[1:]:
        inputs = [values[name] for name in layer.inputs]
        pre, values[layer.out] = builder.layer(layer, inputs, shapes[layer.inputs[0]])
        values[layer.pre or ""] = pre
    y = values[network.outputs[0]]
    if scale := model.preprocessor.target_scale:
        mean, spread = scale_constants(builder, "targets", scale)
        y = y * spread + mean if scale.needs_float64 else (y * spread + mean).type_as(y)
    builder.graph.output(y.node)
    return fx.GraphModule(builder.root, builder.graph, model.kind).eval()
