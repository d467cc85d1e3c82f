"""Describes a model as a table of text."""

from collections.abc import Sequence

from ..core.units import printable
from ..network.layers.base import Layer
from ..network.parameters import elements_of
from ..network.state import INPUT, OUTPUT, ModelState
from ..storage.store import dtype_name

_MAX_ROWS = 40


def table(rows: Sequence[Sequence[object]], alignments: str) -> list[str]:
    """Return the lines of a table. A long one loses its middle rows.

    ``alignments`` has ``<`` or ``>`` for each column.
    """
    if len(rows) > _MAX_ROWS:
        rows = [*rows[: _MAX_ROWS // 2], ["..."] * len(alignments), *rows[1 - _MAX_ROWS // 2 :]]
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return [("  " + "  ".join(map(format, row, formats))).rstrip() for row in cells]


def describe(model: ModelState, with_device: bool = True) -> str:
    """Return a title line and a table of the model's layers."""
    layers = model.network.layers
    size = "" if model.open_widths else f" of {elements_of(model.network.params):,} parameters"
    losses = printable(" + ".join(loss.name for loss in model.losses))
    title = f"{model.kind}{size}: loss {losses}, {dtype_name(model.dtype)}"
    if with_device:
        title += f" on {model.device}"
    if model.prepare:
        title += ", prepared"
    elif model.scales_inputs:
        title += ", standardized"
    ends = {INPUT: layers[0].out, OUTPUT: layers[-1].out}
    unknown = {ends[x] for x in model.open_widths}
    pairs = zip(layers[:1] + layers, layers, strict=False)
    rows = [_row(layer, below, unknown) for below, layer in pairs]
    header = "layer", "form", "activation", "shape", "parameters", ""
    return "\n".join([title, *table([header, *rows], "<<<>><")])


def _row(layer: Layer, below: Layer, unknown: set[str]) -> tuple[str, ...]:
    """Return a layer's cells. The widths of the ``unknown`` outputs are still "auto"."""
    spec = layer.spec
    count = elements_of(layer.params) if unknown.isdisjoint([layer.out, *layer.inputs]) else 0
    shape = *layer.output_shape[:-1], "auto" if layer.out in unknown else layer.size
    reads = "" if layer.inputs == (below.out,) else f"reads {', '.join(layer.inputs)}"
    return (
        layer.name,
        spec.kind or spec.form,
        spec.activation if spec.activation != "linear" else "",
        " x ".join(str(size or "any") for size in shape),
        f"{count:,}" if count else "",
        reads,
    )
