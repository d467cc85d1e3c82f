"""The options as ``TypedDict``s, for type checkers and editors.

``python -m tools.write_options`` writes this file from ``groups.py``. Do not edit it.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if sys.version_info >= (3, 11):
    from typing import Unpack as Unpack
else:  # torch requires it.
    from typing_extensions import Unpack as Unpack

# Jedi does not know Unpack, but completes the fields of a dataclass that gets the keywords.
if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(kind):
        return kind


@dataclass
class _SharedKeywords(TypedDict, total=False):
    learning_rate: float | Mapping[str, float]
    momentum: float
    nesterov: bool | None
    rms_halflife: float
    rms_regularizer: float
    beta1_halflife: float
    beta2_halflife: float
    betas: Sequence[float] | None
    weight_decay: float | None
    decoupled_weight_decay: bool
    damping: float
    adam_learning_rate: float
    rprop_increase: float
    rprop_decrease: float
    rprop_min_step: float
    rprop_max_step: float
    final_lr: float
    gamma: float
    max_gradient_elem: float | None
    adaptive_clipping: float | None
    max_gradient_norm: float | None
    max_global_norm: float | None
    weight_l1: float | None
    weight_l2: float | None
    memory_budget: float | str | None
    offload: str | Literal[False] | None
    scratch_dir: str | PathLike[str] | None
    compile: bool | Literal["auto"] | None


@dataclass
class OptimizerKeywords(_SharedKeywords, total=False):
    """The options of ``Optimizer``."""

    lr: float | Mapping[str, float]
    eps: float


@dataclass
class TrainingKeywords(_SharedKeywords, total=False):
    """The options of the training calls, and then their other and older names."""

    batch_size: int
    accum_steps: int
    train_batches: int | None
    valid_batches: int | None
    shuffle: bool
    epochs: int | None
    validate_every: int
    patience: int | None
    min_improvement: float
    select_by: str
    keep_best: bool
    average: bool | float | None
    schedule: str | Callable[[int], float] | None
    plateau_patience: int
    warmup_steps: int
    trainable: str | Collection[str] | None
    class_weight: str | Mapping[Any, float] | None
    label_smoothing: float | None
    rng: Any | None
    hidden_l1: float | None
    hidden_l2: float | None
    recurrent_state: float | Mapping[str, Any] | None
    recurrent_norm: float | Mapping[str, Any] | None
    contractive: float | None
    input_dropout: float | None
    hidden_dropout: float | None
    output_dropout: float | None
    dropout: Mapping[str, float] | None
    input_noise: float | None
    hidden_noise: float | None
    output_noise: float | None
    noise: Mapping[str, float] | None
    subalgo: str
    freeze: bool
    head: Callable[..., object] | str | None
    reconstruction_loss: str
    gibbs_steps: int
    visible: str
    similarity: float | None
    precision: str | None
    monitors: Mapping[str, Any] | Sequence[tuple[str, Any]] | None
    metrics: Mapping[str, Callable[..., Any]] | None
    monitor_gradients: bool | None
    micro_batch: int | None
    offload_weights: str | Literal[False] | None
    recompute: bool | Literal["auto"] | None
    prefetch: bool | Literal["auto"] | None
    stage_options: Sequence[Mapping[str, Any] | None] | None
    save_progress: str | PathLike[str] | None
    save_every: int | float | None
    resume: bool | None
    keep_stages: str | PathLike[str] | None
    time_limit: float | str | None
    callback: Callable[[dict[str, Any]], object] | None
    progress: bool | Literal["auto"] | None
    ratios: str | Iterable[float] | None
    distributed: bool
    iteration_size: int | None
    max_updates: int | None
    lr: float | Mapping[str, float]
    optimize: str
    algorithm: str
    hidden_dropouts: float | None
    input_dropouts: float | None
    num_updates: int | None
    gradient_clip: float | None
    max_gradient_clip: float | None
    contractive_l2: float | None


class NoiseKeywords(TypedDict, total=False):
    """The options of a prediction."""

    input_dropout: float | None
    hidden_dropout: float | None
    output_dropout: float | None
    dropout: Mapping[str, float] | None
    input_noise: float | None
    hidden_noise: float | None
    output_noise: float | None
    noise: Mapping[str, float] | None
    rng: Any
