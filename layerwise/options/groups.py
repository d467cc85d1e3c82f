"""Every option with its default and its check, grouped by concern."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import checks
from .checks import Check, optional, whole, zero_when_off


def option(default: Any, check: Check) -> Any:
    return field(default_factory=lambda: default, metadata={"check": check})


@dataclass(frozen=True, kw_only=True)
class Batching:
    batch_size: int = option(32, whole(0))
    accum_steps: int = option(1, whole(1))
    train_batches: int | None = option(None, optional(whole(1)))
    valid_batches: int | None = option(None, optional(whole(1)))
    shuffle: bool = option(True, checks.flag)


@dataclass(frozen=True, kw_only=True)
class Stopping:
    epochs: int | None = option(None, optional(whole(1)))
    validate_every: int = option(1, whole(1))
    patience: int | None = option(10, optional(whole(0)))
    min_improvement: float = option(1e-3, checks.non_negative)
    keep_best: bool = option(True, checks.flag)


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    learning_rate: float = option(1e-4, checks.non_negative)
    momentum: float = option(0.0, checks.fraction)
    nesterov: bool = option(False, checks.flag)
    rms_halflife: float = option(14.0, checks.positive)
    # Any smaller, and a step could overflow although its gradient passed the check.
    rms_regularizer: float = option(1e-8, checks.real("at least 1e-30", lambda v: v >= 1e-30))
    beta1_halflife: float = option(7.0, checks.positive)
    beta2_halflife: float = option(69.0, checks.positive)
    betas: tuple[float, float] | None = option(None, optional(checks.betas))
    weight_decay: float = option(0.0, zero_when_off(checks.non_negative))
    rprop_increase: float = option(1.01, checks.real("1 or more", lambda v: v >= 1))
    rprop_decrease: float = option(0.99, checks.real("above 0, up to 1", lambda v: 0 < v <= 1))
    rprop_min_step: float = option(0.0, checks.non_negative)
    rprop_max_step: float = option(100.0, checks.positive)
    final_lr: float = option(0.1, checks.non_negative)
    gamma: float = option(1e-3, checks.positive)
    schedule: str | Callable[[int], float] | None = option(None, optional(checks.schedule))
    warmup_steps: int = option(0, whole(0))


@dataclass(frozen=True, kw_only=True)
class Clipping:
    max_gradient_elem: float = option(0.0, zero_when_off(checks.non_negative))
    adaptive_clipping: float = option(0.0, zero_when_off(checks.non_negative))
    max_gradient_norm: float = option(0.0, zero_when_off(checks.non_negative))
    max_global_norm: float = option(0.0, zero_when_off(checks.non_negative))


@dataclass(frozen=True, kw_only=True)
class Penalties:
    weight_l1: float = option(0.0, zero_when_off(checks.non_negative))
    weight_l2: float = option(0.0, zero_when_off(checks.non_negative))
    hidden_l1: float = option(0.0, zero_when_off(checks.non_negative))
    contractive: float = option(0.0, zero_when_off(checks.non_negative))


@dataclass(frozen=True, kw_only=True)
class Monitoring:
    monitors: tuple[tuple[str, float], ...] = option((), checks.monitors)
    monitor_gradients: bool = option(False, lambda value: value is not None and checks.flag(value))


@dataclass(frozen=True, kw_only=True)
class Perturbations:
    input_dropout: float = option(0.0, zero_when_off(checks.fraction))
    hidden_dropout: float = option(0.0, zero_when_off(checks.fraction))
    output_dropout: float = option(0.0, zero_when_off(checks.fraction))
    dropout: Mapping[str, float] = option({}, checks.by_pattern(checks.fraction))
    input_noise: float = option(0.0, zero_when_off(checks.non_negative))
    hidden_noise: float = option(0.0, zero_when_off(checks.non_negative))
    output_noise: float = option(0.0, zero_when_off(checks.non_negative))
    noise: Mapping[str, float] = option({}, checks.by_pattern(checks.non_negative))


@dataclass(frozen=True, kw_only=True)
class Shortcuts:
    """These save memory or time too, but they do change the result."""

    freeze: bool = option(False, checks.flag)
    precision: str = option("full", checks.precision)


@dataclass(frozen=True, kw_only=True)
class Heads:
    head: Callable[..., object] | None = option(None, optional(checks.head))
    similarity: float = option(0.0, zero_when_off(checks.share))


@dataclass(frozen=True, kw_only=True)
class Memory:
    """These change memory and speed, never the result. ``None`` leaves the choice to the plan."""

    memory_budget: int | None = option(None, optional(checks.size_in_bytes))
    micro_batch: int | None = option(None, optional(whole(1)))
    offload: str | None = option(None, optional(checks.offload))
    offload_weights: str | None = option(None, optional(checks.offload))
    scratch_dir: Path | None = option(None, optional(checks.folder))
    recompute: bool | None = option(None, checks.auto_or_flag)
    prefetch: bool | None = option(None, checks.auto_or_flag)
    compile: bool | None = option(None, checks.auto_or_flag)


@dataclass(frozen=True, kw_only=True)
class Saving:
    save_progress: str | None = option(None, optional(checks.path))
    save_every: int | float | None = option(None, optional(checks.interval))
    resume: bool = option(False, lambda value: value is not None and checks.flag(value))


@dataclass(frozen=True, kw_only=True)
class Reporting:
    callback: Callable[[dict[str, Any]], object] | None = option(None, optional(checks.function))
    progress: bool | None = option(None, checks.auto_or_flag)


@dataclass(frozen=True, kw_only=True)
class Sharing:
    ratios: str | tuple[float, ...] | None = option(None, optional(checks.ratios))
    distributed: bool = option(True, checks.flag)


@dataclass(frozen=True, kw_only=True)
class StageOptions:
    rule: str
    batching: Batching
    stopping: Stopping
    optimizer: OptimizerOptions
    clipping: Clipping
    penalties: Penalties
    perturbations: Perturbations
    shortcuts: Shortcuts
    heads: Heads
    monitoring: Monitoring
    memory: Memory

    @property
    def learning_groups(self) -> tuple[Any, ...]:
        """The groups that decide what is learned from a given sequence of batches."""
        return (
            self.stopping,
            self.optimizer,
            self.clipping,
            self.penalties,
            self.perturbations,
            self.shortcuts,
            self.heads,
        )


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    algo: str
    saving: Saving
    reporting: Reporting
    sharing: Sharing
    default_stage: StageOptions
    first_stages: tuple[StageOptions, ...]

    def for_stage(self, index: int) -> StageOptions:
        return self.first_stages[index] if index < len(self.first_stages) else self.default_stage
