"""Pictures of training, of a plan and of weights. Each function returns a pyplot figure."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .algorithms import ALGORITHMS, WHOLE
from .checkpoint.opening import open_saved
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


def history(
    *runs: Any, metric: str = "loss", labels: Sequence[str] | None = None, x: str | None = None
) -> "Figure":
    """Plot the training and validation curves of runs, with a break at each new stage.

    A run is a model, or the path of a model or progress file. Name several with ``labels``, or give
    one dict of them by name. ``metric`` is any key of the history's losses, such as ``"acc"``.
    ``x`` is ``"epoch"``, ``"updates"`` (the default for a dict) or ``"seconds"`` of training. Each
    stage starts from its loss before training, and only the first run's stages are marked.
    """
    if len(runs) == 1 and isinstance(named := runs[0], Mapping):
        runs, labels, x = tuple(named.values()), labels or list(named), x or "updates"
    x = checks.checked("x", x or "epoch", checks.one_of("epoch", "updates", "seconds"))
    histories = [[row for row in _history_of(run) if "train" in row] for run in runs]
    if not histories or not all(histories):
        raise DataError("there is no history to draw: give one or more models that have trained.")
    if labels is not None and len(labels) != len(runs):
        raise ConfigurationError(f"there are {len(labels)} labels for {len(runs)} models.")
    staged = [list(_stages(rows, x)) for rows in histories]
    curves = [[_curve(stages, side, metric) for side in ("train", "valid")] for stages in staged]
    values = [y for pair in curves for curve in pair for _, y in curve if not math.isnan(y)]
    if not values:
        known = ", ".join(histories[0][-1]["train"])
        raise ConfigurationError(f"the history has no metric {metric!r}; it has {known}.")
    figure, axes = _figure(8, 4)
    names = labels or [f"model {n}" if len(runs) > 1 else "" for n in range(1, len(runs) + 1)]
    for number, (pair, name) in enumerate(zip(curves, names, strict=True)):
        styles = ("training", "-", 0), ("validation", "--", len(runs) == 1)
        for points, (side, style, shift) in zip(pair, styles, strict=True):
            label, color = f"{_literal(name)} {side}".strip(), f"C{number + shift}"
            axes.plot(
                *np.transpose(points), style, marker="o", markersize=3, color=color, label=label
            )
    _mark_stages(axes, staged[0])
    is_wide = min(values) > 0 and max(values) > 5 * min(values)
    axes.set(xlabel=x, ylabel=_literal(metric), yscale="log" if is_wide else "linear")
    axes.locator_params(axis="x", integer=x != "seconds")
    axes.legend(axes.lines, [str(line.get_label()) for line in axes.lines], frameon=False)
    return figure


def _history_of(run: Any) -> _Rows:
    if not isinstance(run, str | os.PathLike):
        _require_models(run)
        return list(run.history)
    with open_saved(run, verify=False) as saved:  # It reads no weights, and needs no modules.
        return saved.model.history


class _Stage(NamedTuple):
    """A stage's rows. ``places`` has its start on the axis, and then the end of each row."""

    rows: _Rows
    places: list[float]


def _stages(rows: _Rows, x: str) -> Iterator[_Stage]:
    start = 0.0
    for _, group in itertools.groupby(rows, lambda row: (row.get("call"), row.get("stage"))):
        own = list(group)
        amounts = [1 if x == "epoch" else row.get(x, 0) for row in own]
        ends = amounts if x == "updates" else itertools.accumulate(amounts)
        yield _Stage(own, places := [start + end for end in (0, *ends)])
        start = places[-1]


def _curve(stages: Sequence[_Stage], side: str, metric: str) -> list[tuple[float, float]]:
    """Return the points that have a finite value, with NaN between stages to break the line."""
    points = []
    for rows, places in stages:
        # The losses before training are those of the validation rows, if there are any.
        is_first_side = (side == "valid") == any(row.get("valid") for row in rows)
        losses = [
            rows[0].get("before") if is_first_side else None,
            *(row.get(side) for row in rows),
        ]
        found = zip(places, ((each or {}).get(metric) for each in losses), strict=True)
        points += [(place, y) for place, y in found if y is not None and math.isfinite(y)]
        points.append((math.nan, math.nan))
    return points[:-1] or points


def _mark_stages(axes: "Axes", stages: Sequence[_Stage]) -> None:
    """Shade every other stage, and name the stages if they are few."""
    for number, (rows, (start, *_, end)) in enumerate(stages):
        if number % 2:
            axes.axvspan(start, end, color="0.94", linewidth=0, zorder=0)
        if len(stages) <= _MAX_NAMED_STAGES:
            is_staged = ALGORITHMS.get(rows[0].get("algo", ""), WHOLE).is_staged
            axes.text(
                (start + end) / 2,
                1.01,
                _literal(rows[0].get("layer" if is_staged else "algo", "")),
                transform=axes.get_xaxis_transform(),
                ha="center",
                va="bottom",
                rotation=90 if end - start < stages[-1].places[-1] / 14 else 0,
            )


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
