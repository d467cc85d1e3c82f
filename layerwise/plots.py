"""Pictures of training, of a plan and of weights. Each function returns a pyplot figure."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .algorithms import ALGORITHMS, WHOLE
from .core.errors import ConfigurationError, DataError, extra
from .core.units import printable
from .models import Model
from .network.parameters import Role
from .network.specs import checked_shape
from .options import checks
from .planning.plan import Plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["filters", "history", "plan"]

_pyplot = extra("matplotlib.pyplot", "plots")
_MAX_NAMED_STAGES = 24
_MIB = 2**20
_Rows = Sequence[dict[str, Any]]


def _figure(width: float, height: float) -> "tuple[Figure, Axes]":
    made: tuple[Figure, Axes] = _pyplot.subplots(figsize=(width, height), layout="constrained")
    made[1].spines[["top", "right"]].set_visible(False)
    return made


def _require_models(*given: object) -> None:
    if kinds := [type(each).__name__ for each in given if not isinstance(each, Model)]:
        raise ConfigurationError(f"give a model itself, or an estimator's net_, not a {kinds[0]}.")


def _literal(text: object) -> str:
    """Escape what is unprintable, and dollar signs, between which matplotlib sees a formula."""
    return printable(text).replace("$", r"\$")


def history(*models: Model, metric: str = "loss", labels: Sequence[str] | None = None) -> "Figure":
    """Plot the training and validation curves of models, with a break at each new stage.

    ``metric`` is any key of the history's losses, such as ``"acc"``. With several models,
    ``labels`` names them, and only the first one's stages are marked.
    """
    _require_models(*models)
    histories = [[row for row in model.history if "train" in row] for model in models]
    if not histories or not all(histories):
        raise DataError("there is no history to draw: give one or more models that have trained.")
    if labels is not None and len(labels) != len(models):
        raise ConfigurationError(f"there are {len(labels)} labels for {len(models)} models.")
    curves = [_points(rows, side, metric) for rows in histories for side in ("train", "valid")]
    values = [value for curve in curves for _, value in curve]
    if not values:
        known = ", ".join(histories[0][-1]["train"])
        raise ConfigurationError(f"the history has no metric {metric!r}; it has {known}.")
    figure, axes = _figure(8, 4)
    names = labels or [f"model {n}" if len(models) > 1 else "" for n in range(1, len(models) + 1)]
    for number, (rows, name) in enumerate(zip(histories, names, strict=True)):
        for side, style, shift in ("train", "-", 0), ("valid", "--", len(models) == 1):
            label = f"{_literal(name)} {'training' if side == 'train' else 'validation'}".strip()
            color = f"C{number + shift}"
            _draw_curve(axes, rows, side, metric, linestyle=style, color=color, label=label)
    _mark_stages(axes, histories[0])
    is_wide = min(values) > 0 and max(values) > 5 * min(values)
    axes.set(xlabel="epoch", ylabel=_literal(metric), yscale="log" if is_wide else "linear")
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False)
    return figure


def _points(rows: _Rows, side: str, metric: str, first: int = 1) -> list[tuple[int, float]]:
    """Return (epoch, value) for each row that has a finite value of the metric."""
    found = ((n, (row.get(side) or {}).get(metric)) for n, row in enumerate(rows, start=first))
    return [(n, value) for n, value in found if value is not None and math.isfinite(value)]


def _stages(rows: _Rows) -> Iterator[tuple[int, _Rows]]:
    """Yield each stage's first epoch, counted over the whole history, and its rows."""
    first = 1
    for _, group in itertools.groupby(rows, lambda row: (row.get("call"), row.get("stage"))):
        yield first, (own := list(group))
        first += len(own)


def _draw_curve(axes: "Axes", rows: _Rows, side: str, metric: str, **style: Any) -> None:
    gap = math.nan, math.nan  # It breaks the line between stages.
    points = [x for first, own in _stages(rows) for x in (*_points(own, side, metric, first), gap)]
    axes.plot(*zip(*points[:-1], strict=True), marker="o", markersize=3, **style)


def _mark_stages(axes: "Axes", rows: _Rows) -> None:
    """Shade every other stage, and name the stages if they are few."""
    stages = list(_stages(rows))
    for number, (first, own) in enumerate(stages):
        if number % 2:
            axes.axvspan(first - 0.5, first + len(own) - 0.5, color="0.94", linewidth=0, zorder=0)
        if len(stages) <= _MAX_NAMED_STAGES:
            is_staged = ALGORITHMS.get(own[0].get("algo", ""), WHOLE).is_staged
            axes.text(
                first + (len(own) - 1) / 2,
                1.01,
                _literal(own[0].get("layer" if is_staged else "algo", "")),
                transform=axes.get_xaxis_transform(),
                ha="center",
                va="bottom",
                rotation=90 if len(own) < len(rows) / 14 else 0,
            )
    axes.set_xlim(left=0.5)


def plan(plan: Plan) -> "Figure":
    """Plot the memory that each stage holds on its device, beside the budget if one was given.

    Activations and tiles are never there together, so a stage's peak is marked on its bar.
    """
    if not isinstance(plan, Plan):
        raise ConfigurationError(f"give the result of net.plan(...), not a {type(plan).__name__}.")
    figure, axes = _figure(8, 4)
    places, below = np.arange(len(plan.stages)), np.zeros(len(plan.stages))
    for number, kind in enumerate(plan.stages[0].footprint.by_label()):
        sizes = np.array([stage.footprint.by_label()[kind] for stage in plan.stages]) / _MIB
        if sizes.any():
            axes.bar(places, sizes, 0.6, below, color=f"C{number}", label=kind)
        below = below + sizes
    peaks = [stage.peak_bytes / _MIB for stage in plan.stages]
    axes.hlines(peaks, places - 0.36, places + 0.36, color="black", label="peak")
    budgets = [stage.resources.budget_bytes / _MIB for stage in plan.stages]
    resources = plan.stages[0].resources
    if resources.is_budget_given or max(budgets) < 10 * max(peaks):
        label = "budget" if resources.is_budget_given else "free"
        axes.hlines(budgets, places - 0.5, places + 0.5, "firebrick", "dashed", label=label)
    names = [_literal(stage.layer) for stage in plan.stages]
    axes.set_xticks(places, names, rotation=90 * (len(places) > 12))
    axes.set(xlabel="stage", ylabel=f"MiB on {resources.device}", ylim=(0, 1.05 * axes.dataLim.y1))
    figure.legend(loc="outside right upper", frameon=False, reverse=True)
    return figure


def filters(
    model: Model, layer: str | int = 1, shape: Sequence[int] | None = None, count: int = 64
) -> "Figure":
    """Plot the incoming weights of a layer's first ``count`` units, each scaled to its largest.

    ``shape`` is the picture that a dense layer's inputs make: ``(28, 28)``, or ``(32, 32, 3)`` with
    colours last. It defaults to a square. A convolution's filters have their own shape.
    """
    _require_models(model)
    count = checks.checked("count", count, checks.whole(1))
    shape = checks.checked("shape", shape, checks.optional(checked_shape))
    pictures = _pictures(model, layer, shape, count)
    largest = np.abs(pictures).max(axis=(1, 2, 3), keepdims=True)
    pictures = 0.5 + pictures / np.where(largest > 0, 2 * largest, 1)
    height, width, colours = pictures.shape[1:]
    columns = min(len(pictures), max(1, round(math.sqrt(len(pictures) * height / width))))
    rows = -(-len(pictures) // columns)
    pad = [(0, rows * columns - len(pictures)), (0, 1), (0, 1), (0, 0)]
    framed = np.pad(pictures, pad, constant_values=1)
    framed = framed.reshape(rows, columns, height + 1, width + 1, -1)
    sheet = framed.swapaxes(1, 2).reshape(rows * (height + 1), -1, colours)[:-1, :-1]
    figure, axes = _figure(6, 0.3 + 6 * min(1.5, max(0.2, len(sheet) / sheet.shape[1])))
    image = sheet if colours == 3 else sheet[..., 0]
    axes.imshow(image, "gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set_axis_off()
    axes.set_title(f"{len(pictures)} filters of {_literal(model._state.network.layer(layer).name)}")
    return figure


def _pictures(model: Model, key: str | int, shape: Any, count: int) -> NDArray[Any]:
    """Return a layer's weights as (units, height, width, colours), with one colour or three."""
    layer = model._state.network.layer(key)
    weights = next((p for p in layer.used_params if p.role in (Role.MATRIX, Role.WEIGHTS)), None)
    if weights is None or layer.spec.form == "tied":
        raise ConfigurationError(f"{layer.name} has no weights of its own. Choose another layer.")
    first = slice(0, min(count, weights.values.shape[0]))
    units = weights.values.read(first, model.device).cpu().numpy()
    if units.ndim > 2:
        units = np.moveaxis(units, 1, -1)
    else:
        side, size = math.isqrt(units.shape[1]), units.shape[1]
        shape = shape or (side, side)
        if None in shape or math.prod(shape) != size or len(shape) > 3:
            raise ConfigurationError(
                f"a unit of {layer.name} has {size} weights, which make no picture of shape "
                f"{shape}. Give shape=(height, width) or (height, width, colours)."
            )
        with_colours = shape if len(shape) == 3 else (*shape, 1)
        units = units.reshape(len(units), *with_colours)
    units = units.reshape(len(units), -1, *units.shape[-2:])
    if units.shape[-1] in (1, 3):
        return units
    return np.moveaxis(units, -1, 2).reshape(len(units), units.shape[1], -1, 1)  # Side by side.
