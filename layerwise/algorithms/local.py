"""``algo="local"``: each hidden layer learns from its own head, and passes no gradient down."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from ..core import seeds
from ..core.errors import ConfigurationError
from ..network.building import Stack
from ..network.context import Values, owner
from ..network.graph import Network
from ..network.heads import add_head_like, with_channels_last
from ..network.layers.base import Layer
from ..network.losses import Loss, as_real, hidden_layers, needed_for
from ..network.objective import Term, weighted_sum
from ..network.passes import Pass, backward
from ..network.specs import LayerSpec
from ..network.state import ModelState
from ..options.groups import RunOptions, StageOptions, Staging
from .base import Algorithm
from .stage import Stage


class Local(Algorithm):
    """Trains all layers in one stage, block by block.

    A net with only one hidden layer needs no heads, so it is trained in the ordinary way.
    """

    name = "local"
    staging_options = "head", "similarity"
    unused_options = frozenset({"recompute"})
    exclusive_options = {"similarity": "a loss"}
    has_output_heads = True

    def problems(self, options: StageOptions) -> Iterator[str]:
        if options.staging.head == "output":
            yield f"head='output' is for algo='layerwise', not for {self.name!r}."
        if options.penalties.contractive:
            yield "contractive needs a gradient through all layers, which algo='local' has not."

    def stage(
        self, model: ModelState, run: RunOptions, layers: Sequence[Layer], index: int
    ) -> Stage:
        stage = super().stage(model, run, layers, index)
        shape = model.network.by_output[model.losses[0].output].output_shape
        if stage.options.staging.similarity and all(size == 1 for size in shape):
            raise ConfigurationError(
                "similarity correlates rows of targets, which need two outputs or more."
            )
        return replace(stage, kind_of_pass=LocalPass) if _tops(stage, model.network) else stage

    def network(self, model: ModelState, stage: Stage, key: seeds.Key) -> Network:
        whole, losses = model.network, stage.objective.losses
        return _with_local_heads(whole, _tops(stage, whole), losses, stage.options.staging, key)

    def segments(self, stage: Stage, network: Network, recompute: bool) -> Sequence[Network]:
        if not (tops := _tops(stage, network)):
            return super().segments(stage, network, recompute)
        return _blocks(network, tops, stage.objective.losses, stage.options.staging.similarity)

    def validated(self, stage: Stage, network: Network) -> Network:
        return network.subgraph(stage.objective.reads)  # That leaves out the heads.

    def coupling_loss(self, stage: Stage) -> str | None:
        has_similarity = stage.kind_of_pass is LocalPass and stage.options.staging.similarity
        return "the similarity loss" if has_similarity else None


def _tops(stage: Stage, network: Network) -> list[str]:
    """Return the layers that get heads. The last hidden layer learns from the real output."""
    return [layer.name for layer in hidden_layers(stage.objective.losses, network)[:-1]]


@dataclass(frozen=True, kw_only=True)
class Block(Network):
    """A part of a network that learns on its own.

    It has the layers that lead to the hidden layer ``top``, and the heads on that layer. The last
    block has all remaining layers. ``real`` and ``headed`` are indices of the model's losses: the
    block computes the first kind on the model's own outputs, and the second on its heads.
    ``passed`` are the outputs that later blocks read.
    """

    top: str | None
    real: Sequence[int]
    headed: Sequence[int]
    passed: Sequence[str]
    similarity: float = 0.0
    renamed: Mapping[str | None, str] = field(default_factory=dict)


def _head_name(top: str, like: str) -> str:
    return f"{top}:head for {like}"


def _similarity_name(top: str) -> str:
    return f"{top}:similarity"


def _block_numbers(network: Network, tops: Sequence[str]) -> dict[str, int]:
    """Return each layer's block number: the first block whose top needs it, or else the last."""
    numbers = {name: number for number, name in enumerate(tops)}
    for layer in reversed(network.layers):
        block = numbers.setdefault(layer.name, numbers.get(layer.name.partition(":")[0], len(tops)))
        for below in map(owner, layer.inputs):
            numbers[below] = min(numbers.get(below, block), block)
    return numbers


def _block_of(loss: Loss, numbers: Mapping[str, int]) -> int:
    return max(numbers[owner(name)] for name in loss.reads)


def _with_local_heads(
    whole: Network, tops: Sequence[str], losses: Sequence[Loss], options: Staging, key: seeds.Key
) -> Network:
    """Return the network with a head on each of ``tops`` for every loss that lies above it."""
    network = needed_for(losses, whole)
    stack, numbers = Stack(network.layers, whole.dtype), _block_numbers(network, tops)
    for number, top in enumerate(map(network.layer, tops)):
        later = (loss for loss in losses if _block_of(loss, numbers) > number)
        above = [name for loss in later for name in loss.reads]
        for index, like in enumerate(dict.fromkeys(whole.by_output[name] for name in above)):
            name = _head_name(top.name, like.name)
            add_head_like(stack, whole, top, like, name, options, (*key, number, index))
        if options.similarity and above:
            name = _similarity_name(top.name)
            below = with_channels_last(stack, top, name)
            spec = LayerSpec(name=name, form="ff", size=below.size, inputs=(below.out,))
            stack.add(spec, (*key, number, "similarity"))
    return replace(network, layers=stack.layers)


def _blocks(
    network: Network, tops: Sequence[str], losses: Sequence[Loss], similarity: float
) -> list[Block]:
    """Split a network with local heads into a block for each of ``tops``, and one for the rest."""
    numbers, found = _block_numbers(network, tops), []
    wanted: set[str] = set()
    for number, top in reversed(list(enumerate([*tops, None]))):
        layers = tuple(layer for layer in network.layers if numbers[layer.name] == number)
        real = [n for n, loss in enumerate(losses) if _block_of(loss, numbers) == number]
        headed = [n for n, loss in enumerate(losses) if _block_of(loss, numbers) > number]
        renamed: dict[str | None, str] = {
            name: f"{_head_name(str(top), owner(name))}:{name.rpartition(':')[2]}"
            for n in headed
            for name in losses[n].reads
        }
        passed = sorted(name for name in wanted if numbers[owner(name)] <= number)
        reads = [name for n in real for name in losses[n].reads]
        compared = [f"{_similarity_name(top)}:out"] if top and similarity and headed else []
        block = Block(
            layers=layers,
            outputs=(*reads, *renamed.values(), *compared, *passed),
            dtype=network.dtype,
            top=top,
            real=real,
            headed=headed,
            passed=passed,
            similarity=similarity if compared else 0.0,
            renamed=renamed,
        )
        found.append(block)
        wanted.update(reads, *(layer.inputs for layer in layers))
    return found[::-1]


class LocalPass(Pass):
    """A pass that trains block by block. It reports the model's own losses, not the heads'."""

    def train(
        self, segments: Sequence[Network], scale: float, on_peak_memory: Callable[[], None]
    ) -> None:
        values = self._inputs_for(segments[0])
        for block in segments:
            assert isinstance(block, Block)
            self._learn(block, values, scale, on_peak_memory)
            if (top := f"{block.top}:out") in values:  # Its head has read it without noise.
                values[top] = self.hook(top, values[top])

    def _learn(
        self, block: Block, values: Values, scale: float, on_peak_memory: Callable[[], None]
    ) -> None:
        """Train one block. Leave in ``values`` what later blocks read, detached from its graph."""

        def hook(name: str, value: Tensor) -> Tensor:
            return value if name == top else self.hook(name, value)

        pairs, top = self._pairs(), f"{block.top}:out"
        on_heads = [(_on_heads(pairs[n][0], block.renamed), pairs[n][1]) for n in block.headed]
        terms = self._forward(block, values, hook, pairs + on_heads, is_training=True)
        terms += self._reported([pairs[n] for n in block.real], values, block.dtype)
        for loss, targets in on_heads:
            factor = loss.weight * (1 - block.similarity)
            terms.append(weighted_sum(*self._unreduced(loss, values, targets, block.dtype), factor))
        if block.similarity:
            terms.append(self._similarity_loss(block, values, *on_heads[0]))
        passed = {name: values[name].detach() for name in block.passed}
        values.clear()
        values.update(passed)
        on_peak_memory()
        backward(terms, scale)

    def _similarity_loss(self, block: Block, values: Values, loss: Loss, targets: Tensor) -> Term:
        """Return how far the correlations between rows are from those between their targets.

        After Nøkland and Eidnes 2019. A feature that varies over time or space is summarized by
        its standard deviation.
        """
        features = values[f"{_similarity_name(str(block.top))}:out"].to(block.dtype)
        if features.ndim > 2:
            features = features.flatten(1, -2)
            if features.shape[1] > 1:
                features = features.var(1, correction=0).add(1e-12).sqrt()
        targets = as_real(targets, values[loss.output]).to(block.dtype)
        squares = (_correlations(features) - _correlations(targets)).square()
        if (weights := self.batch.row_weights()) is None:
            return weighted_sum(squares, None, block.similarity)
        total = weights.sum().clamp(min=torch.finfo(weights.dtype).tiny)
        return weighted_sum(squares @ weights / total, weights, block.similarity)


def _correlations(rows: Tensor) -> Tensor:
    rows = rows.flatten(start_dim=1)
    unit = functional.normalize(rows - rows.mean(dim=1, keepdim=True), dim=1, eps=1e-8)
    return unit @ unit.T


def _on_heads(loss: Loss, renamed: Mapping[str | None, str]) -> Loss:
    logits, variance = renamed.get(loss.logits), renamed.get(loss.variance)
    return replace(loss, output=renamed[loss.output], logits=logits, variance=variance)
