"""Works out which steps or positions of a hidden layer line up with those of a later one."""

from typing import NamedTuple

from .graph import Network
from .layers.base import Layer
from .layers.convolution import Convolution
from .layers.recurrent import Recurrent


class Axis(NamedTuple):
    """Add so many zeros ``before`` and ``after``, or cut if negative, and take every ``stride``."""

    before: int = 0
    after: int = 0
    stride: int = 1


def alignment(network: Network, lower: Layer, upper: Layer) -> list[Axis] | None:
    """Return how to line up each axis of ``lower``, or ``None`` if a layer between them hides that.

    A convolution's output lines up with the middle of its filter, or if it is causal with the end.
    """
    found = dict.fromkeys(lower.output_names, [Axis()] * (len(lower.output_shape) - 1))
    for layer in network.layers[network.layers.index(lower) + 1 :]:
        axes = next((found[name] for name in layer.inputs if name in found), None)
        if axes is None or len(axes) != len(layer.output_shape) - 1:
            continue
        if isinstance(layer, Convolution):
            each = zip(axes, layer.spans, layer.borders, layer.stride, strict=True)
            axes = [_through(*parts, layer.spec.border_mode == "causal") for parts in each]
        elif not (layer.is_pointwise or isinstance(layer, Recurrent)):
            continue
        found |= dict.fromkeys(layer.output_names, axes)
    return found.get(upper.out)


def _through(axis: Axis, span: int, border: tuple[int, int], stride: int, is_causal: bool) -> Axis:
    centre = span - 1 if is_causal else (span - 1) // 2
    before, after = border[0] - centre, border[1] - (span - 1 - centre)
    return Axis(
        axis.before + before * axis.stride, axis.after + after * axis.stride, axis.stride * stride
    )
