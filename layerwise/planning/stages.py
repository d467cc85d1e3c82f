"""Splits a training call into stages. Training the whole net is a list of one."""

from dataclasses import dataclass

from .. import seeds
from ..errors import ConfigurationError
from ..network.graph import Network
from ..network.noise import Noise
from ..network.state import ModelState
from ..options.groups import RunOptions, StageOptions


@dataclass(frozen=True, kw_only=True)
class Stage:
    """``layer`` is the one that the stage adds, or the output layer if it trains the whole net.
    The first ``frozen`` hidden layers only supply its input."""

    number: int
    count: int
    layer: str
    frozen: int
    options: StageOptions
    noise: Noise

    def __str__(self) -> str:
        return f"stage {self.number}/{self.count}"

    @property
    def is_last(self) -> bool:
        return self.number == self.count

    def key(self, model: ModelState, call: int) -> seeds.Key:
        return model.seed, call, self.number

    def network(self, model: ModelState, call: int = 0) -> Network:
        """The layers that the stage trains. A head is new each time, and not yet allocated."""
        whole = model.network
        if not self.is_last:
            whole = whole.with_head(self.number, model.dtype, (*self.key(model, call), "head"))
        return whole.split(self.frozen)[1]

    def frozen_network(self, model: ModelState) -> Network:
        return model.network.split(self.frozen)[0]


def make_stages(network: Network, options: RunOptions) -> list[Stage]:
    hidden = network.layers[1:-1] if options.algo == "layerwise" else ()
    added = hidden or network.layers[-1:]
    if len(options.first_stages) > len(added):
        raise ConfigurationError(
            f"stage_options has {len(options.first_stages)} entries, but algo={options.algo!r} "
            f"trains this net in {len(added)} stage(s). Remove the extra ones."
        )
    stages = []
    for index, layer in enumerate(added):
        chosen = options.for_stage(index)
        if chosen.stepping.schedule == "cosine" and chosen.stopping.epochs is None:
            raise ConfigurationError("schedule='cosine' needs epochs, to know where it ends.")
        frozen = index if chosen.shortcuts.freeze else 0
        noise = Noise.resolve(chosen.perturbations, network, frozen)
        stages.append(
            Stage(
                number=index + 1,
                count=len(added),
                layer=layer.name,
                frozen=frozen,
                options=chosen,
                noise=noise,
            )
        )
    return stages
