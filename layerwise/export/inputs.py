"""The rows that an export takes, and the part of its graph that prepares and scales them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.errors import ConfigurationError, warn
from ..data.fields import Inputs
from ..network.state import ModelState
from ..preprocess.columns import IGNORED, NUMBER, Columns
from ..preprocess.scaling import Scale
from ..storage.store import dtype_name
from .forms import Builder


def _filled_inside(model: ModelState) -> Columns | None:
    """Return the model's columns if its export takes raw rows, and fills their gaps itself.

    That needs a table of numbers. An autoencoder's export takes rows like those that it returns.
    """
    columns = model.preprocessor.columns
    if columns is None or not columns.is_numeric:
        return None
    return None if model.is_autoencoder and {x.width for x in columns.each} != {1} else columns


def prepared(model: ModelState, x: Any) -> NDArray[Any]:
    """Return rows as the numbers that the model's export takes."""
    inputs = Inputs(model, x)
    values = inputs.values(rows := slice(0, inputs.rows))
    if (columns := _filled_inside(model)) and not model.is_autoencoder:
        values = inputs.source.read(rows).reshape(*values.shape[:-1], len(columns))
        fill = np.where(columns.layout.has_gaps, np.nan, columns.layout.means)  # NaN sets a mark.
        values = np.where(columns.is_gap(values), fill, values)
    if model.network.vocabulary:
        return np.array(values)
    return values.astype(dtype_name(model.dtype_of(model.network.layers[0].out)))


def check_columns(model: ModelState, takes_prepared: bool) -> None:
    """Name the columns that an export cannot read, unless the caller knows of ``prepared``."""
    columns, names = model.preprocessor.columns, model.preprocessor.input_names
    if takes_prepared or columns is None or _filled_inside(model):
        return
    others = {
        i: x
        for i, x in enumerate(columns.each)
        if x.kind not in (NUMBER, IGNORED) or x.most_percent
    }
    listed = ", ".join(repr(names[i]) if names else str(i) for i in list(others)[:10])
    lack = f"convert the text or dates in the column(s) {listed}" if others else "fill the gaps"
    message = (
        f"an export cannot {lack}. With prepared=True, it takes the {columns.width} numbers that "
        "net.prepared(rows) gives for a row."
    )
    # Dates such as 20241231 make a table of numbers, which a caller would expect it to take.
    if others and all(column.came_as_numbers for column in others.values()):
        raise ConfigurationError(message)
    warn(message.replace("With prepared=True, it", "It"))


def input_width(model: ModelState) -> int:
    return len(_filled_inside(model) or ()) or model.network.layers[0].size


def add_inputs(builder: Builder, model: ModelState) -> Any:
    """Add the graph's input, and return it as the network's first layer takes it."""
    x: Any = builder.tracer.create_proxy("placeholder", "x", (), {})
    if model.preprocessor.columns:  # This refuses one column, which would otherwise broadcast.
        x = x.unflatten(-1, (input_width(model),))
    if columns := _filled_inside(model):
        x = _with_gaps_filled(builder, columns, x)
    if (scale := model.preprocessor.input_scale) is None:
        return x
    # Scaling is done in float64, since a mean may be large beside the spread.
    mean, spread = scale_constants(builder, "inputs", scale)
    x = (x - mean) / spread
    if scale.limit:
        limit = torch.full((len(scale.mean),), scale.limit, dtype=torch.float64)
        limit = builder.constant("inputs", "limit", limit)
        inside = x.minimum(limit).maximum(-limit)
        x = inside + x.sign() * (x - inside).abs().log1p()
    # The buffer follows the module through ``.half()`` or ``.double()``.
    return x.type_as(builder.constant("inputs", "like", torch.zeros(1, dtype=model.dtype)))


def _with_gaps_filled(builder: Builder, columns: Columns, x: Any) -> Any:
    """Do in torch what ``Columns.expand`` does for numbers."""
    layout, count = columns.layout, len(columns)
    sources = np.zeros(columns.width, np.int64)  # Of each input, among the values and the gaps.
    sources[layout.starts[layout.is_scalar]] = np.flatnonzero(layout.is_scalar)
    sources[layout.gap_inputs[layout.has_gaps]] = count + np.flatnonzero(layout.has_gaps)
    arrays = {"fill": layout.means, "is_unread": layout.is_unread, "sources": sources}
    means, is_unread, index = (
        builder.constant("inputs", name, torch.tensor(values)) for name, values in arrays.items()
    )
    is_gap = x.isnan().logical_or(is_unread)
    for mark in columns.numeric_gap_marks:
        is_gap = is_gap.logical_or(x == mark)
    filled = means.where(is_gap, x.type_as(means))
    return torch.cat([filled, is_gap.type_as(means)], -1).index_select(-1, index)


def scale_constants(builder: Builder, owner: str, scale: Scale) -> list[Any]:
    parts = {"mean": scale.mean, "spread": scale.spread}
    return [builder.constant(owner, name, torch.tensor(x)) for name, x in parts.items()]
