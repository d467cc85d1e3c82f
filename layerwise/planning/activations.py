"""The memory of one piece of a batch, found by rehearsing both passes with sizes for tensors.

Each method mirrors its namesake in ``network/`` or ``training/step.py``, and holds its blocks
exactly as long as that holds tensors. The tests check the result on the simulated card.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ..network.graph import Network
from ..network.layers import Dense, Layer
from ..network.losses import Loss
from ..network.noise import Noise
from ..network.state import ModelState
from ..storage.tiles import elements_per_tile

_LABEL_BYTES = 8

# In tensors of the output's size: the most that a loss adds in the forward pass, what it keeps of
# that, and the most that it adds in the backward pass; for real targets, and then for labels.
_LOSS_TENSORS: dict[str, tuple[tuple[int, int, int], ...]] = {
    "mse": ((1, 0, 1), (2, 1, 1)),
    "mae": ((2, 1, 2), (2, 1, 2)),
    "xe": ((2, 1, 2), (1, 1, 2)),
    "xe of outputs": ((3, 1, 2), (2, 1, 2)),
    "callable": ((6, 3, 4), (6, 3, 4)),  # A guess.
}


@dataclass
class _Tally:
    live: int = 0
    peak: int = 0

    def touch(self, size: int) -> None:
        self.peak = max(self.peak, self.live + size)


class _Block:
    """Stands for a tensor: it counts for as long as something refers to it."""

    def __init__(self, tally: _Tally, size: int) -> None:
        self.tally, self.size = tally, size
        tally.touch(size)
        tally.live += size

    def __del__(self) -> None:
        self.tally.live -= self.size


@dataclass
class _Node:
    """A step of the backward pass: it holds ``saved``, and makes a gradient of ``result`` bytes
    while using at most ``working``. A factored gradient keeps what comes in, and what was saved."""

    result: int
    saved: Sequence[_Block] = ()
    working: int = 0
    keeps_factors: bool = False


@dataclass(kw_only=True)
class Rehearsal:
    """Good for one pass. ``half`` is the size of an element inside the layers, ``full`` elsewhere.
    ``fetches_*`` say that those tiles are copied to the device."""

    model: ModelState
    rows: int
    tile_elements: int
    half: int
    fetches_weights: bool
    fetches_gradients: bool = False
    noise: Noise = field(default_factory=lambda: Noise({}, {}))
    dense_gradients: Collection[str] = ()

    def __post_init__(self) -> None:
        self.full = self.model.dtype.itemsize
        # The most that the data can have, so that a plan made without data is the run's own.
        has_one = self.model.is_classifier or self.model.loss == Loss("xe")
        outputs = self.model.network.layers[-1].size
        self.weight_columns = self.model.weighted * (1 if has_one else outputs)
        self._tally = _Tally()
        self._tape: list[_Node] | None = None
        self._factors: list[_Block] = []
        self._has_lower_layer = False

    def infer(self, network: Network) -> int:
        """The peak of a pass without gradients."""
        inputs = self._new(network.layers[0], self.full)
        self._forward(network, inputs)
        return self._tally.peak

    def evaluate(self, network: Network) -> int:
        inputs, targets = self._new(network.layers[0], self.full), self._targets()
        self._loss(*self._forward(network, inputs), targets)
        return self._tally.peak

    def train(self, segments: Sequence[Network]) -> int:
        """The peak of both passes, with the factors that they leave."""
        piece = self._new(segments[0].layers[0], self.full), self._targets()
        *lower, top = segments
        inputs = [piece[0]]
        for segment in lower:
            inputs.append(self._forward(segment, inputs[-1])[0])
        self._tape = []
        self._loss(*self._forward(top, inputs[-1]), piece[1])
        gradient = [self._backward([_Block(self._tally, 0)])]
        for segment in reversed(lower):
            inputs.pop()
            self._forward(segment, inputs[-1])
            gradient.append(self._backward(gradient))
        return self._tally.peak

    def _backward(self, incoming: list[_Block]) -> _Block:
        gradient = incoming.pop()
        while self._tape:
            node = self._tape.pop()
            self._tally.touch(node.working)
            if node.keeps_factors:
                self._factors += gradient, *node.saved
            gradient = _Block(self._tally, node.result)
        return gradient

    def _forward(self, network: Network, x: _Block) -> tuple[_Block, _Block]:
        """The last layer's output, and the same before its activation."""
        for layer in network.layers[:-1]:
            x = self._layer(layer, x)[0]
        return self._layer(network.layers[-1], x)

    def _layer(self, layer: Layer, x: _Block) -> tuple[_Block, _Block]:
        if not isinstance(layer, Dense):
            self._has_lower_layer = False
            return self._perturb(layer, "out", x, records=False), x
        inputs = self.rows * layer.w.shape[0] * self.half
        pre = self._product(layer, x if x.size == inputs else _Block(self._tally, inputs))
        if layer.is_output and self.half != self.full:
            self._record(_Node(pre.size))
            pre = self._new(layer, self.full)
        activated = pre = self._perturb(layer, "pre", pre)
        if layer.spec.activation != "linear":
            activated = _Block(self._tally, pre.size)
            self._record(_Node(pre.size, [activated]))
        return self._perturb(layer, "out", activated), pre

    def _perturb(self, layer: Layer, site: str, value: _Block, records: bool = True) -> _Block:
        name, elements = f"{layer.name}:{site}", self.rows * layer.size
        if name in self.noise.stds and value.size < 4 * elements:
            self._tally.touch(4 * elements + value.size)  # It is drawn in float32.
        if name not in self.noise.dropouts:
            return _Block(self._tally, value.size) if name in self.noise.stds else value
        mask = _Block(self._tally, elements)
        if records:
            self._record(_Node(value.size, [mask]))
        return _Block(self._tally, value.size)

    def _product(self, layer: Dense, x: _Block) -> _Block:
        is_dense = layer.w.name in self.dense_gradients
        adding = self._tile(layer) * self.full * self.fetches_gradients + self.widened(layer)
        passing_on = self._multiply(layer, transposed=True) * self._has_lower_layer
        working = max(adding * is_dense, passing_on, 2 * layer.size * self.full)
        self._record(_Node(x.size * self._has_lower_layer, [x], working, not is_dense))
        self._has_lower_layer = True
        self._tally.touch(self._multiply(layer, transposed=False))
        result = self._new(layer, self.half)
        self._tally.touch(layer.size * self.full * self.fetches_weights)  # The bias.
        return result

    def _multiply(self, layer: Dense, transposed: bool) -> int:
        """The most that a product holds, its result included."""
        inputs, outputs = layer.w.shape
        tile, is_cast = self._tile(layer), self.half != self.full
        fetching = tile * (self.full * self.fetches_weights + self.half * is_cast)
        copy = tile * self.half * (is_cast or self.fetches_weights)
        result = self.rows * (inputs if transposed else outputs) * self.half
        if tile == inputs * outputs:
            return max(fetching, copy + result)
        if transposed:
            return self.rows * inputs * self.full + max(fetching, copy + result * is_cast)
        return result + max(fetching, copy + self.rows * tile // inputs * self.half)

    def widened(self, layer: Dense) -> int:
        """The full-precision copies of half-precision factors that make a tile of the gradient."""
        inputs = layer.w.shape[0]
        elements = self.rows * (inputs + self._tile(layer) // inputs)
        return elements * self.full * (self.half != self.full)

    def _loss(self, output: _Block, pre: _Block, targets: _Block) -> None:
        model, last = self.model, self.model.network.layers[-1]
        name = "callable" if model.loss.is_custom else model.loss.name
        is_perturbed = f"{last.name}:out" in (*self.noise.stds, *self.noise.dropouts)
        uses_logits = name == "xe" and last.spec.activation == "softmax" and not is_perturbed
        if name == "xe" and not uses_logits:
            name = "xe of outputs"
        forward, kept, backward = _LOSS_TENSORS[name][model.is_classifier]
        if model.weighted and not name.startswith("xe"):
            forward, backward = forward + (self.weight_columns > 1), backward + 1
        row_steps = (self.weight_columns == 1) + name.startswith("xe")
        per_row = self.rows * self.full * (row_steps + bool(row_steps))
        hits = self.rows * (2 * _LABEL_BYTES + 1) * model.is_classifier
        self._tally.touch(per_row + max(forward * output.size, kept * output.size + hits))
        if uses_logits and self._tape:
            self._tape.pop()
        saved = [_Block(self._tally, kept * output.size)]
        saved += [] if uses_logits or name == "mae" else [output]
        self._record(_Node(output.size, saved, backward * output.size + per_row))

    def _targets(self) -> _Block:
        outputs = self.model.network.layers[-1].size
        per_row = _LABEL_BYTES if self.model.is_classifier else outputs * self.full
        return _Block(self._tally, self.rows * (per_row + self.weight_columns * self.full))

    def _record(self, node: _Node) -> None:
        if self._tape is not None:
            self._tape.append(node)

    def _new(self, layer: Layer, itemsize: int) -> _Block:
        return _Block(self._tally, self.rows * layer.size * itemsize)

    def _tile(self, layer: Dense) -> int:
        return elements_per_tile(layer.w.values.shape, self.tile_elements)
