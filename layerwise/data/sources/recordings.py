"""``layerwise.recordings``: windows and their targets, from a list of series of any lengths."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ...core.errors import ConfigurationError, DataError
from ...options import checks
from ...preprocess.window import Window
from .source import Source
from .subsets import Subset
from .windows import JoinedReader, Recordings, WindowReader, Windows


def recordings(
    inputs: Iterable[Any],
    targets: Iterable[Any] | None = None,
    window: int = 8,
    step: int = 1,
    lookahead: int = 0,
    flatten: bool = True,
) -> Any:
    """Return data whose rows are windows of frames: ``(x, y)``, or ``x`` without ``targets``.

    No window crosses from one recording to the next, and nothing is read until it is used. A model
    that trains on it saves the window, and ``stream`` and ``predict`` then take plain frames.

    :param inputs: A list of recordings. Each is an array, a DataFrame or an HDF5 dataset of frames.
    :param targets: For each of those, a recording of the same length.
    :param window: The frames in a row.
    :param step: The frames from one row to the next.
    :param lookahead: How far before the window's last frame its target lies.
    :param flatten: Whether a row is one vector, or has the shape (window, features).

    Example::

        net = layerwise.Regressor(["auto", 32, "auto"])
        net.finetune(layerwise.recordings([x[:60], x[60:]], [y[:60], y[60:]], window=4))
    """
    size = checks.checked("window", window, checks.whole(1))
    step = checks.checked("step", step, checks.whole(1))
    lookahead = checks.checked("lookahead", lookahead, checks.whole(0))
    if lookahead >= size:
        raise ConfigurationError(
            f"lookahead must be below the window of {size}, so that the target lies in it."
        )
    frames, shapes = _joined("inputs", inputs)
    lengths = tuple(shape[0] for shape in shapes)
    for number, length in enumerate(lengths):
        if length < size:
            raise DataError(
                f"recording {number} has {length} frame(s), too few for a window of {size}. Leave "
                "it out, or pad it."
            )
    is_flat = checks.checked("flatten", flatten, checks.flag)
    cut = Window(size, min(step, 2**40), lookahead, is_flat, shapes[0][1:])
    x = Subset(windows := Windows(frames, None, cut, lengths), slice(None))
    if targets is None:
        return x
    others, shapes = _joined("targets", targets)
    if len(shapes) != len(lengths):
        raise DataError(
            f"there are {len(lengths)} recordings of inputs, but {len(shapes)} of targets."
        )
    for number, (length, shape) in enumerate(zip(lengths, shapes, strict=True)):
        if length != shape[0]:
            raise DataError(
                f"recording {number} has {length} frames of inputs, but {shape[0]} of targets. "
                "They need the same number."
            )
    return x, Subset(others, windows.target_frames())


def as_rows(window: Window, x: Any) -> Any:
    """Return the windows of ``x`` if it is a recording, and otherwise ``x`` itself."""
    shape = getattr(x, "shape", None)
    is_frames = shape and math.prod(shape[1:]) == math.prod(window.frame_shape)
    is_windows = isinstance(getattr(x, "whole", None), Windows) or window.size == window.step == 1
    if is_windows or not is_frames:
        return x
    return recordings([x], None, window.size, window.step, window.lookahead, window.is_flat)


def require_window(own: Window | None, source: Source) -> None:
    """Raise if the source's windows have their targets at another frame than a model's own."""
    given = source.reader.windows.window if isinstance(source.reader, WindowReader) else None
    if own and given and given.lookahead != own.lookahead:
        raise DataError(
            f"the model has learned with lookahead={own.lookahead}, but these recordings have "
            f"{given.lookahead}. Give layerwise.recordings the same one."
        )


def _joined(name: str, given: Any) -> tuple[Recordings, list[tuple[int, ...]]]:
    """Return the recordings as one part, with the shape of each. Raise unless they are alike."""
    is_one = len(getattr(given, "shape", (0, 0, 0))) < 3 or isinstance(given, str)
    if is_one or not isinstance(given, Iterable):
        raise DataError(f"the {name} must be a list of recordings. Give a single one as [frames].")
    parts, sources = list(given.values() if isinstance(given, Mapping) else given), list[Source]()
    if not parts:
        raise DataError(f"the {name} have no recording.")
    for number, part in enumerate(parts):
        columns = sources[0].reader.columns if sources else None
        sources.append(Source(f"{name} of recording {number}", part, columns))
        first, own = (source.shape[1:] or (1,) for source in (sources[0], sources[-1]))
        if own != first:
            raise DataError(
                f"the {name} of recording {number} have frames of shape {own}, but those of "
                f"recording 0 have {first}. Give each as (frames, features)."
            )
    return Recordings(parts, {None: JoinedReader(sources)}), [source.shape for source in sources]
