"""Every option of the training calls, with its type, default and check, and its help below it.

The checks, the docstrings and the command's flags come from here. So do ``keywords.py`` and the
manual's page of options: after a change, run ``python -m tools.write_options``. The name of a field
is the caller's keyword, and progress files keep it, so it may never change.

The defaults here are those of ``train``. For ``pretrain`` and ``finetune``, ``planning/policy.py``
chooses others for the options that are marked ``is_chosen``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints

from . import checks
from .checks import auto_or_flag, flag, non_negative, optional, positive, whole, zero_when_off
from .declaration import option, options_in

_LIMIT = optional(whole(1))
_STRENGTH = zero_when_off(non_negative)
_RATE = zero_when_off(checks.fraction)
# With a smaller epsilon, a step could overflow although its gradient is finite.
_EPSILON = checks.real("at least 1e-30", lambda value: value >= 1e-30)
_DAMPING = checks.real("from 1e-6 to 1e6", lambda value: 1e-6 <= value <= 1e6)
_GROWTH = checks.real("1 or more", lambda value: value >= 1)
_SHRINKAGE = checks.real("above 0, up to 1", lambda value: 0 < value <= 1)
_PATH = "str | PathLike[str]"
_LOCATION = "str | Literal[False]"
_AUTO = 'bool | Literal["auto"]'
_BY_PATTERN = "float | Mapping[str, Any]"
_chosen = partial(option, is_chosen=True)
OF_TARGETS = frozenset({"select_by", "class_weight", "label_smoothing", "metrics"})
"""The options that only matter to an algorithm whose loss reads the targets."""


@dataclass(frozen=True, kw_only=True)
class Batching:
    """Batches."""

    batch_size: int = _chosen(32, whole(0))
    """Rows in a batch; 0 is all rows."""
    accum_steps: int = option(1, whole(1))
    """Batches per update. ``batch_size=256, accum_steps=2`` gives the result of ``batch_size=512``,
    with 256 rows on the device at a time."""
    train_batches: int | None = _chosen(None, _LIMIT, aliases=("iteration_size",))
    """Batches per epoch; ``None`` is one pass over the data. It is rounded up to whole updates, and
    the next epoch goes on where the last ended."""
    valid_batches: int | None = _chosen(None, _LIMIT, aliases=("iteration_size",))
    """Batches per validation; ``None`` is all. It takes the same rows each time, spread evenly over
    its data."""
    shuffle: bool = option(True, flag)
    """A new order of the rows for each pass over the data."""


@dataclass(frozen=True, kw_only=True)
class Stopping:
    """Stopping."""

    epochs: int | None = _chosen(None, _LIMIT, aliases=("max_updates",))
    """The most epochs of each stage; ``None`` is no limit."""
    validate_every: int = _chosen(1, whole(1))
    """Epochs between validations. A stage is also validated before its first epoch and after its
    last, always without noise or dropout."""
    patience: int | None = _chosen(10, optional(whole(0)))
    """A stage stops once more than this many validations in a row bring no improvement; ``None``
    never stops."""
    min_improvement: float = option(1e-3, non_negative)
    """The relative gain in validation that counts as improvement."""
    select_by: str = option("loss", checks.text)
    """What ``patience``, ``keep_best`` and ``"plateau"`` follow. It is ``"loss"``, or else
    ``"acc"`` or a name in ``metrics``, for which higher is better."""
    keep_best: bool = _chosen(True, flag)
    """End each stage with the weights of its best validation. The copy is never on a GPU. On
    the CPU with no budget, one of 64 MiB or more is a file in ``scratch_dir``, if that has room for
    it and for two progress files."""


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The update rule."""

    learning_rate: float = _chosen(
        1e-4, checks.rates, given_as="float | Mapping[str, float]", aliases=("lr",)
    )
    """The size of a step. In the models it may go by layer, as in ``{'out': 1e-3, '*': 1e-4}``: the
    first pattern that matches counts. A layer without one has 1e-4, or 0.05 under ``whitened``."""
    rates_by_layer: tuple[tuple[str, float], ...] = ()  # The parser puts a dict of rates here.
    momentum: float = _chosen(0.0, checks.fraction)
    """The share of the last step that joins the next, from 0 to below 1."""
    nesterov: bool = option(False, checks.flag_or_none)
    """Use Nesterov's form of momentum."""
    rms_halflife: float = option(14.0, positive)
    """The half-life of the running means, in updates."""
    rms_regularizer: float = _chosen(1e-8, _EPSILON)
    """The epsilon that keeps a step's divisor above 0."""
    beta1_halflife: float = option(7.0, positive)
    """The half-life of the gradient's mean, in updates."""
    beta2_halflife: float = option(69.0, positive)
    """The half-life of the gradient's mean square, in updates."""
    betas: tuple[float, float] | None = option(
        None, optional(checks.betas), given_as="Sequence[float]"
    )
    """Adam's two rates of decay, in place of the half-lives. For ``adamw``, ``adabound`` and
    ``amsbound`` the default is torch's, ``(0.9, 0.999)``."""
    weight_decay: float = _chosen(0.0, _STRENGTH)
    """At each update, the weights shrink by this times the rate. That holds under ``adamw``, where
    the default is 0.01, under ``whitened``, and with ``decoupled_weight_decay``. Otherwise it means
    ``weight_l2``, and warns."""
    decoupled_weight_decay: bool = _chosen(False, flag)
    """Have ``weight_decay`` shrink the weights under any rule, as it does under ``adamw``."""
    average: float = _chosen(0.0, checks.average, given_as="bool | float")
    """Validate and keep a running average of the weights. A number is the share of the average that
    an update leaves as it is, and ``True`` is 0.999. In a shorter run, the average covers about the
    last tenth of the updates. It takes as much memory as the weights, and lives with the state."""
    damping: float = option(0.1, _DAMPING)
    """What whitening adds to each eigenvalue, as a share of a row's mean square norm. More brings
    the step closer to the plain gradient's."""
    adam_learning_rate: float = option(1e-3, non_negative)
    """The rate of the parameters that are neither a matrix nor its bias, which learn by adam."""
    rprop_increase: float = option(1.01, _GROWTH)
    """A step's factor while its sign holds."""
    rprop_decrease: float = option(0.99, _SHRINKAGE)
    """A step's factor when its sign flips."""
    rprop_min_step: float = option(0.0, non_negative)
    """The smallest step."""
    rprop_max_step: float = option(100.0, positive)
    """The largest step."""
    final_lr: float = option(0.1, non_negative)
    """The rate on which a step's bounds close in."""
    gamma: float = option(1e-3, positive)
    """How fast the bounds close in on ``final_lr``."""
    schedule: str | Callable[[int], float] | None = _chosen(None, optional(checks.schedule))
    """``"cosine"``, which needs ``epochs``, lowers the rate to 0. ``"plateau"`` halves it when
    validation stalls. A callable maps the number of
    updates that the stage has made to a factor. The factor also scales the steps of ``adadelta``
    and ``rprop``, and ``final_lr``."""
    plateau_patience: int = _chosen(2, whole(1))
    """Validations in a row without improvement, after which ``"plateau"`` halves the rate."""
    warmup_steps: int = _chosen(0, whole(0))
    """Updates over which the rate rises linearly. It multiplies any schedule."""


@dataclass(frozen=True, kw_only=True)
class Learning:
    """What is learned."""

    trainable: tuple[str, ...] | None = option(
        None, optional(checks.patterns), given_as="str | Collection[str]"
    )
    """Only the layers with these names or patterns learn, as in ``['hid3', 'out']``. The others
    keep their bits, and have no gradient and no state; a module among them runs as in
    validation."""
    class_weight: str | tuple[tuple[Any, float], ...] | None = option(
        None, optional(checks.class_weight), given_as="str | Mapping[Any, float]"
    )
    """A weight for each label, or ``"balanced"`` to let all classes weigh the same. It equals the
    same weights given by row, in validation too. A label that a dict leaves out has 1."""
    label_smoothing: float = option(0.0, zero_when_off(checks.share))
    """The share of each target that the loss ``"xe"`` spreads over all classes, as in torch. The
    validation loss has it too."""
    rng: int | None = option(None, optional(checks.seed), given_as="Any")
    """The seed of this call's row order, noise and heads, in place of the model's."""


@dataclass(frozen=True, kw_only=True)
class Clipping:
    """Clipping, once per update and in this order."""

    max_gradient_elem: float = option(0.0, _STRENGTH)
    """The limit on each element of a gradient."""
    adaptive_clipping: float = option(0.0, _STRENGTH)
    """The limit on each unit's gradient norm, as a share of its weights' norm. That norm counts as
    at least 1e-3 (Brock et al. 2021). A bias is one unit, and so is a word's vector."""
    max_gradient_norm: float = option(0.0, _STRENGTH)
    """The limit on each parameter's gradient norm."""
    max_global_norm: float = option(0.0, _STRENGTH)
    """The limit on the norm of all gradients together."""


@dataclass(frozen=True, kw_only=True)
class Penalties:
    """Penalties."""

    weight_l1: float = option(0.0, _STRENGTH)
    """Penalize the weights' mean absolute value. It is averaged over matrices, and filters and
    embeddings count as such."""
    weight_l2: float = option(0.0, _STRENGTH)
    """Penalize the weights' mean square, averaged over matrices."""
    hidden_l1: float = option(0.0, _STRENGTH)
    """Penalize the mean absolute output, averaged over hidden layers."""
    hidden_l2: float = option(0.0, _STRENGTH)
    """Penalize the mean square output, averaged over hidden layers."""
    recurrent_state: tuple[str, float] | None = option(
        None, checks.penalty_by_pattern, given_as=_BY_PATTERN
    )
    """Penalize the mean square of the outputs' change from step to step. It is averaged over the
    hidden layers, or over the outputs that match, as in ``dict(weight=0.1,
    pattern='hid1:out')``."""
    recurrent_norm: tuple[str, float] | None = option(
        None, checks.penalty_by_pattern, given_as=_BY_PATTERN
    )
    """Likewise, penalize the mean square of the change in their norm (Krueger and Memisevic
    2015)."""
    contractive: float = option(0.0, _STRENGTH)
    """Penalize the mean square of the hidden layers' derivatives by the input. This penalty (Rifai
    et al. 2011) is estimated from one vector of random signs per row, at the price of one more
    backward pass, and rules out ``recompute``."""


@dataclass(frozen=True, kw_only=True)
class Perturbations:
    """Dropout and noise."""

    input_dropout: float = option(0.0, _RATE)
    """The share p of the inputs to drop. Kept values are scaled by 1/(1 - p)."""
    hidden_dropout: float = _chosen(0.0, _RATE)
    """The share of the hidden layers' outputs to drop. Hidden layers are those that have parameters
    and that another layer reads."""
    output_dropout: float = option(0.0, _RATE)
    """The share of the last layer's outputs to drop."""
    dropout: Mapping[str, float] = _chosen({}, checks.by_pattern(checks.fraction))
    """Dropout by pattern, as in ``{'hid*': 0.1}``. Patterns are globs over output names such as
    ``hid1:pre`` and ``hid1:out``; one without a colon means ``:out``. A head has the output layer's
    name."""
    input_noise: float = option(0.0, _STRENGTH)
    """The standard deviation of Gaussian noise on the inputs. Noise comes before dropout."""
    hidden_noise: float = option(0.0, _STRENGTH)
    """The standard deviation of Gaussian noise on the hidden layers' outputs."""
    output_noise: float = option(0.0, _STRENGTH)
    """The standard deviation of Gaussian noise on the last layer's outputs."""
    noise: Mapping[str, float] = option({}, checks.by_pattern(non_negative))
    """Noise by pattern, as for ``dropout``."""


@dataclass(frozen=True, kw_only=True)
class Staging:
    """Stages and heads."""

    subalgo: str = _chosen("rmsprop", checks.word)
    """The update rule inside stages."""
    freeze: bool = option(False, flag)
    """Have each stage train only its own layer and head, on the outputs of those below."""
    head: Callable[..., object] | str | None = option(None, optional(checks.head))
    """Makes each temporary head: a function from the input's shape and the output's size to a new
    ``torch.nn.Module``. With ``"output"``, each stage of ``"layerwise"`` uses the real output
    layer, as trained so far, if the stage's layer has the last hidden one's shape."""
    reconstruction_loss: str = option("mse", checks.one_of("mse", "bce"))
    """The loss of ``algo="pretrain"``. ``"bce"`` has a logistic decoder, and is for values from 0
    to 1."""
    gibbs_steps: int = option(1, whole(1))
    """The length of the chain in contrastive divergence."""
    visible: str = _chosen("binary", checks.one_of("binary", "gaussian"))
    """What the first machine reads: ``"binary"`` values from 0 to 1, or ``"gaussian"`` ones with a
    spread near 1."""
    similarity: float = option(0.0, zero_when_off(checks.share))
    """The weight of the similarity loss, from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class MixedPrecision:
    """Precision."""

    precision: str = option("full", checks.precision)
    """With ``"bf16"`` or ``"fp16"``, layers multiply in half precision. Weights, state and
    validation keep full precision, and fp16 scales the loss. On the CPU, ``"bf16"`` rounds only the
    operands of large dense products, and only where that is faster: with AMD's AVX-512 or Intel's
    AMX. With ``"tf32"``, a recent NVIDIA card rounds the operands of float32 products to 10
    bits."""


@dataclass(frozen=True, kw_only=True)
class Monitoring:
    """Monitors."""

    monitors: tuple[tuple[str, float], ...] = option(
        (), checks.monitors, given_as="Mapping[str, Any] | Sequence[tuple[str, Any]]"
    )
    """Report the share of an output's values below a level, as in ``{'hid1': 0.1}``. A pattern may
    have several levels. The shares appear among the losses, as ``hid1:out<0.1``."""
    metrics: Mapping[str, Callable[..., Any]] = option({}, checks.metrics)
    """Scores of each validation, as in ``{'f1': sklearn.metrics.f1_score}``. Each function gets
    ``y_true`` and ``y_pred`` in your units or labels, without the rows of weight 0, and its result
    goes into ``history``. If its second argument is named ``y_score`` or ``y_proba``, it gets
    probabilities: of two classes, the second's."""
    monitor_gradients: bool = option(False, checks.flag_or_none)
    """Report each gradient's squared norm before clipping. It appears among the training losses, as
    ``grad(hid1.w)``."""


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Memory and speed, which the plan decides unless they are given."""

    memory_budget: int | None = option(None, optional(checks.size_in_bytes), given_as="float | str")
    """The most memory on the device, in bytes or as ``"4GB"`` or ``"1.5GiB"``. By default it is the
    model's budget, or else what is free."""
    micro_batch: int | None = option(None, _LIMIT)
    """Rows on the device at a time. It changes the result only by rounding, with dropout, noise,
    weights and clipping included, unless a loss or a module couples rows."""
    offload: str | None = option(None, optional(checks.offload), given_as=_LOCATION)
    """Where the optimizer's state lives: ``"cpu"``, ``"disk"``, or ``False`` for the device."""
    offload_weights: str | None = option(None, optional(checks.offload), given_as=_LOCATION)
    """Where the matrices of dense and recurrent layers live, with the values of ``offload``."""
    scratch_dir: Path | None = option(None, optional(checks.folder), given_as=_PATH)
    """The folder for what goes to disk; by default, a temporary one on a real disk."""
    recompute: bool | None = option(None, auto_or_flag, given_as=_AUTO)
    """Keep only some layers' outputs, and compute the rest again in the backward pass."""
    prefetch: bool | None = option(None, auto_or_flag, given_as=_AUTO)
    """Read the next micro-batch in a thread."""
    compile: bool | None = option(None, auto_or_flag, given_as=_AUTO)
    """Run the update as native code, not in torch's operators."""


@dataclass(frozen=True, kw_only=True)
class Saving:
    """Saving and resuming."""

    save_progress: str | None = option(None, optional(checks.path), given_as=_PATH)
    """The progress file. ``{}`` in its name becomes the time of each save."""
    save_every: int | float | None = option(None, optional(checks.interval))
    """Epochs between saves if an int, minutes if a float, never if 0; by default 10.0. The end of a
    stage is always saved."""
    resume: bool = option(False, checks.flag_or_none)
    """Go on from the progress file, if there is one."""
    keep_stages: str | None = option(None, optional(checks.path), given_as=_PATH)
    """A folder in which each stage of ``"layerwise"`` writes its result, as ``stage-N.pkl``."""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Time."""

    time_limit: float | None = option(None, optional(checks.seconds), given_as="float | str")
    """The most time for the whole call, in seconds or as ``"10min"`` or ``"2h"``. The stages share
    it, and each makes at least one update. A run that it cuts short does not repeat bit for bit."""


@dataclass(frozen=True, kw_only=True)
class Reporting:
    """Reporting."""

    callback: Callable[[dict[str, Any]], object] | None = option(None, optional(checks.function))
    """Called with each new row of ``history``. A true result ends the stage."""
    progress: bool | None = option(None, auto_or_flag, given_as=_AUTO)
    """Draw bars with the stage, epoch, losses and memory; by default, on a terminal or in a
    notebook."""


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """Several processes."""

    ratios: str | tuple[float, ...] | None = option(
        None, optional(checks.ratios), given_as="str | Iterable[float]"
    )
    """Each process's share of a batch under torchrun, or ``"auto"`` to measure them; by default,
    equal shares."""
    distributed: bool = option(True, flag)
    """Under torchrun, share the run with the other processes."""


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """Stage by stage."""

    stage_options: tuple[dict[str, Any], ...] | None = option(
        None, optional(checks.keyword_dicts), given_as="Sequence[Mapping[str, Any] | None]"
    )
    """Other options for the first stages in turn, as in ``[{'epochs': 1}]``. Those of saving,
    time, reporting and several processes hold for the whole call."""


@dataclass(frozen=True, kw_only=True)
class StageOptions:
    """The checked options of one stage."""

    batching: Batching
    stopping: Stopping
    optimizer: OptimizerOptions
    learning: Learning
    clipping: Clipping
    penalties: Penalties
    perturbations: Perturbations
    staging: Staging
    amp: MixedPrecision
    monitoring: Monitoring
    memory: Memory

    @property
    def rule(self) -> str:
        return self.staging.subalgo

    @property
    def learning_groups(self) -> list[Any]:
        """The groups that decide what is learned from a given sequence of batches."""
        others = Batching | Monitoring | Memory
        return [group for group in vars(self).values() if not isinstance(group, others)]


@dataclass(frozen=True)
class RunOptions:
    """The checked options of one training call.

    ``given`` has the options that the caller gave, and ``defaults`` the call's own defaults, which
    replace the declared ones. ``chooser`` is "pretrain" or "finetune" if that call chooses the
    options that the caller left out.
    """

    algo: str
    saving: Saving
    timing: Timing
    reporting: Reporting
    sharing: Sharing
    default_stage: StageOptions
    first_stages: tuple[StageOptions, ...]
    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    chooser: str | None = None

    @property
    def given_by_stage(self) -> list[dict[str, Any]]:
        """What the caller gave for ``default_stage``, and then for each of ``first_stages``."""
        shared = {name: value for name, value in self.given.items() if name != "stage_options"}
        return [shared, *(shared | own for own in self.given.get("stage_options") or ())]

    def for_stage(self, index: int) -> StageOptions:
        return self.first_stages[index] if index < len(self.first_stages) else self.default_stage


STAGE_GROUPS: dict[str, type] = get_type_hints(StageOptions)
GROUPS: tuple[type, ...] = *STAGE_GROUPS.values(), Overrides, Saving, Timing, Reporting, Sharing
OPTIONS = {name: declared for group in GROUPS for name, declared in options_in(group)}
ALIASES = {
    alias: [name for name, other in OPTIONS.items() if alias in other.aliases]
    for declared in OPTIONS.values()
    for alias in declared.aliases
}
