"""Chooses the options that a caller of ``pretrain`` or ``finetune`` leaves out.

``choose`` is the entry point, and ``_Policy`` has a method for each choice. Every choice is a pure
function of the given options, the size of the data and the net, so the device, the budget and the
clock cannot change it. An option that is not chosen here has the default that ``options/groups.py``
declares. ``docs/performance.rst`` has the measurements.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import algorithms
from ..algorithms.base import Algorithm
from ..core.serialization import saved_as
from ..data.loading.order import DataSize
from ..data.streams import STREAMED_BATCHES
from ..network.layers.base import Layer
from ..network.layers.embedding import Embedding
from ..network.losses import hidden_layers
from ..network.parameters import Role, elements_of
from ..network.shapes import Fixed
from ..network.state import ModelState
from ..optim.rules import RULES
from ..options.declaration import options_in
from ..options.groups import OPTIONS, OptimizerOptions, Perturbations, RunOptions

Values = dict[str, Any]

_FEWEST_ROWS_TO_SPLIT, _MOST_HELD_OUT = 50, 20_000
_NEED_VALIDATION = "patience", "metrics", "select_by", "plateau_patience"
# A caller who gives one of these expects rmsprop, so the stages never switch to whitened.
_RULE_OPTIONS = {name for name, _ in options_in(OptimizerOptions)} - {"schedule", "warmup_steps"}
_RULE_OPTIONS |= {"weight_l1", "weight_l2", "max_gradient_elem", "contractive"}
_NOISE = {name for name, _ in options_in(Perturbations)}
_MOMENTUM = 0.9
# A run's forward passes may take this many multiplications in total. However large the net is, the
# run still makes this many passes over the data.
_MULTIPLICATIONS, _FEWEST_PASSES = 1e12, 1.5
_MOST_UPDATES, _MOST_EPOCHS, _LONGEST_EPOCH = 12_000, 400, 500
_WIDE = 1024  # A layer is wide if each of its units has this many inputs.
_SATURATING = "logistic", "sigmoid", "tanh"


@dataclass(frozen=True)
class LeftOut:
    """The values that a run uses for the options which its caller left out.

    A progress file stores this. ``stages`` has the values for the default stage, and then for each
    entry of ``stage_options``. ``share`` is the share of the rows that is held out. ``is_migrated``
    marks a run that began under formats 1 to 4.
    """

    stages: list[dict[str, Any]] = saved_as("stages")
    share: float = saved_as("share")
    is_migrated: bool = saved_as("is_migrated", False)

    def resumed(
        self, options: RunOptions, model: ModelState, train: DataSize, valid: DataSize | None
    ) -> list[Values]:
        """Return the values for a call that resumes the run, in the form that ``choose`` does."""
        count = len(options.given_by_stage)
        stages = [*self.stages, *self.stages[:1] * count, *[{}] * count][:count]
        pairs = zip(stages, options.given_by_stage, strict=True)
        if self.is_migrated or all("epochs" in kept | given for kept, given in pairs):
            return stages
        # The saved run had explicit epochs and this call omits them, so they are chosen now.
        ends = (
            {name: values[name] for name in ("epochs", "patience") if name in values}
            for values in choose(options, model, train, valid)
        )
        return [x if "epochs" in x else x | end for x, end in zip(stages, ends, strict=True)]


def held_out_share(options: RunOptions, rows: int) -> float:
    """Return the share of the rows to validate on, for a call that has no validation data."""
    is_needed = any(map(_needs_validation, options.given_by_stage))
    if not (options.chooser and is_needed) or not algorithms.named(options.algo).makes_updates:
        return 0.0
    if rows < _FEWEST_ROWS_TO_SPLIT:
        return 0.0
    return min(max(0.1, 200 / rows), 0.2, _MOST_HELD_OUT / rows)


def _needs_validation(given: Values) -> bool:
    is_asked_for = any(given.get(name) not in (None, {}) for name in _NEED_VALIDATION)
    return is_asked_for or given.get("epochs") is None or given.get("schedule") == "plateau"


def choose(
    options: RunOptions, model: ModelState, train: DataSize, valid: DataSize | None
) -> list[Values]:
    """Return values for the options that the caller left out.

    The first dict is for the default stage, and the others are for the entries of
    ``stage_options``. ``valid`` is ``None`` if there are no rows to validate on.
    """
    if not options.chooser or not algorithms.named(options.algo).makes_updates:
        return [{} for _ in options.given_by_stage]
    chosen = (_Policy(options, given, model, train, valid) for given in options.given_by_stage)
    return [{k: v for k, v in each.values().items() if k not in each.given} for each in chosen]


def usual_step(layer: Layer, rule: str, fan_in: int = 1) -> float:
    """Return the learning rate that suits a layer, without momentum.

    A rule such as adam moves every weight by about the rate, so a unit's output moves by the rate
    times its number of inputs. That number counts as at least ``fan_in``.
    """
    if rule == "whitened":  # It moves each unit by about its rate.
        return 0.05
    weights = [x for x in layer.used_params if x.role in (Role.MATRIX, Role.WEIGHTS)]
    if not isinstance(layer, Embedding):
        fan_in = max([fan_in, *(math.prod(x.values.shape[1:]) for x in weights)])
    most = 1e-3 if layer.spec.form == "module" else 7.5e-3  # Modules are tuned for Adam's 1e-3.
    return min(most, 0.6 / fan_in) * {"sgd": 10, "nag": 10, "adagrad": 5}.get(rule, 1)


def _fits_targets_in_stages(algorithm: Algorithm) -> bool:
    return algorithm.is_staged and algorithm.uses_targets


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


@dataclass(frozen=True)
class _Policy:
    """The choices for the stages that have these ``given`` options."""

    call: RunOptions
    given: Values
    model: ModelState
    train: DataSize
    valid: DataSize | None

    def values(self) -> Values:
        values = dict(self.algorithm.defaults_if_scaled) if self.model.scales_inputs else {}
        if self.algorithm.defaults:  # An algorithm with its own defaults keeps them.
            is_watched = self.valid or _needs_validation({"epochs": 1} | self.given)
            return values | ({} if is_watched else self._without_validation(1))
        values |= {"batch_size": self.batch_size, "subalgo": self.rule} | self._length()
        if self.has_own_rate:
            return values
        return self._update() | self._decay() | self._dropout() | values

    # What the call, the data and the net are like.

    @cached_property
    def algorithm(self) -> Algorithm:
        return algorithms.named(self.call.algo)

    @property
    def has_own_rate(self) -> bool:
        return "learning_rate" in self.given

    @cached_property
    def rows(self) -> int:
        """The rows of a pass. Data without an end counts as a large set."""
        train = self.train
        return train.rows * ((train.length or 10 * STREAMED_BATCHES) if train.is_streamed else 1)

    @cached_property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.model.network.layers if layer.params]

    @cached_property
    def hidden(self) -> list[Layer]:
        return hidden_layers(self.model.losses, self.model.network)

    @cached_property
    def shapes(self) -> Mapping[str, Fixed]:
        return self.model.network.shapes(self.train.shape)

    @cached_property
    def work_per_row(self) -> int:
        """The multiplications of a forward pass. A weight counts at each step or position."""
        multiplying = (layer for layer in self.layers if not isinstance(layer, Embedding))
        uses = ((x.used_params, math.prod(self.shapes[x.out][:-1])) for x in multiplying)
        return sum(elements_of(params) * count for params, count in uses) or 1

    @cached_property
    def prefers_whitened(self) -> bool:
        """Whether it is a dense net that the whitened rule trains better than rmsprop does.

        That holds for a net so wide that a run can afford only a few passes, and for a regressor on
        data with many rows and columns.
        """
        matrices = [x for layer in self.layers for x in layer.used_params if x.is_matrix]
        if len(self.train.shape) != 1 or any(layer.spec.form != "ff" for layer in self.layers):
            return False
        widest = max((matrix.values.shape[1] for matrix in matrices), default=0)
        is_costly = widest >= _WIDE and 20 * self.rows * self.work_per_row > _MULTIPLICATIONS
        is_regressor = not (self.model.is_classifier or self.model.is_autoencoder)
        return is_costly or (is_regressor and min(self.rows, *self.train.shape) >= _WIDE)

    @cached_property
    def is_deep(self) -> bool:
        """Whether the net is so deep that its lower layers would not learn without stages."""
        saturating = sum(layer.spec.activation in _SATURATING for layer in self.hidden)
        return len(self.hidden) + saturating > 5

    @property
    def has_short_stages(self) -> bool:
        """Whether the stages are kept short, because finetuning will follow."""
        is_staged = self.algorithm.is_staged
        return self.call.chooser == "pretrain" and is_staged and not self.has_own_rate

    @property
    def has_gentle_stages(self) -> bool:
        """Whether the stages get few updates and a low rate, since the net would learn anyway.

        They must not overfit, because only the longer run that follows can find the best point to
        stop.
        """
        is_plain = _fits_targets_in_stages(self.algorithm) and not self.given.get("freeze")
        is_easy = not (self.prefers_whitened or self.is_deep or "epochs" in self.given)
        return self.has_short_stages and is_plain and is_easy

    @property
    def has_whitened_stages(self) -> bool:
        """Whether the stages are short runs of the whitened rule, which can take larger steps."""
        return (
            self.rule == "whitened"
            and _fits_targets_in_stages(self.algorithm)
            and self.prefers_whitened
        )

    @property
    def is_polishing(self) -> bool:
        """Whether the call finetunes a wide net that is already trained, and has little to gain."""
        model, deferred = self.model, self.model.deferred_pretraining
        is_next = deferred and _fits_targets_in_stages(algorithms.named(deferred.algo))
        is_trained = model.has_trained_output or bool(is_next and self.call.chooser == "finetune")
        return (
            self.prefers_whitened
            and is_trained
            and not self.has_own_rate
            and self.call.algo in RULES
        )

    # The batches, and how many.

    @cached_property
    def batch_size(self) -> int:
        """A size that gives about fifty batches per pass.

        If the caller gave a rate, it was most likely tuned at theanets' 32, so that size is kept.
        """
        if "batch_size" in self.given or self.has_own_rate:
            return int(self.given.get("batch_size", OPTIONS["batch_size"].default))
        most = 128 if self.work_per_row > 10**6 else 256
        return max(1, min(max(32, 16 * round(self.rows / 800)), most) // self.accum_steps)

    @property
    def accum_steps(self) -> int:
        return int(self.given.get("accum_steps", 1))

    @cached_property
    def rows_per_update(self) -> int:
        size = self.train.rows if self.train.is_streamed else self.batch_size or self.rows
        return min(self.rows, size * self.accum_steps)

    @cached_property
    def updates_per_pass(self) -> int:
        return -(-self.rows // self.rows_per_update)

    @cached_property
    def updates(self) -> int:
        """The most updates of a stage, where the caller gives no ``epochs``."""
        per_pass = self.updates_per_pass
        affordable = _MULTIPLICATIONS / self.work_per_row / self.rows_per_update
        most = _MOST_UPDATES * (4 if self.has_own_rate else 1)
        whole = max(min(affordable, most), _FEWEST_PASSES * per_pass, 100)
        if self.has_gentle_stages:
            return math.ceil(min(max(per_pass, 100), whole / 10 / max(1, len(self.hidden))))
        if self.has_short_stages:
            wanted = 300 if self.prefers_whitened else max(2 * per_pass, 300)
            return round(max(min(max(wanted, per_pass), whole / max(1, len(self.hidden))), 30))
        return round(max(whole / 8, affordable / 2, 30) if self.is_polishing else whole)

    @cached_property
    def updates_per_epoch(self) -> int:
        """An epoch is a pass, unless that would leave a stage with too few validations."""
        if given := self.given.get("train_batches"):
            return -(-int(given) // self.accum_steps)
        is_endless = self.train.is_streamed and not self.train.length
        if "epochs" in self.given or "train_batches" in self.given:
            return -(-STREAMED_BATCHES // self.accum_steps) if is_endless else self.updates_per_pass
        if is_endless:
            return min(self.updates, STREAMED_BATCHES)
        if self.updates < 2 * self.updates_per_pass:
            return self.updates
        return min(self.updates_per_pass, max(_LONGEST_EPOCH, self.updates // 10))

    @cached_property
    def epochs(self) -> int | None:
        # With one batch a pass, as for XOR, the loss needs more epochs to settle.
        most = max(_MOST_EPOCHS, 1000 // self.updates_per_epoch)
        usual = min(max(1, round(self.updates / self.updates_per_epoch)), most)
        epochs: int | None = self.given.get("epochs", usual)
        return epochs

    def _length(self) -> Values:
        values: Values = {"epochs": self.epochs}
        if not (self.valid or _needs_validation(self.given)):
            return values | self._without_validation(self.epochs or 1)
        if self.given.get("epochs"):
            return values
        per_epoch = self.updates_per_epoch
        if per_epoch != self.updates_per_pass or (self.train.is_streamed and not self.train.length):
            values["train_batches"] = per_epoch * self.accum_steps
        valid = self.valid or self.train
        size = valid.rows if valid.is_streamed else self.batch_size
        rows = valid.rows * ((valid.length or STREAMED_BATCHES) if valid.is_streamed else 1)
        # A validation takes all of its rows, unless that would be a good part of the run's time.
        affordable = int(_MULTIPLICATIONS / 100 / self.work_per_row)
        most = max(1024, affordable, per_epoch * self.rows_per_update // 4)
        if size and rows > most and self.may_sample:
            values["valid_batches"] = -(-most // size)
        if not self.has_own_rate:
            patience = 2 if self.is_polishing else min(max(15, -(-480 // per_epoch)), 50)
            values["patience"] = patience
            values |= {"plateau_patience": -(-patience // 3)} if self.schedule == "plateau" else {}
        return values

    def _without_validation(self, epochs: int) -> Values:
        """Check a few training rows at the start and the end, to warn if nothing is learned."""
        values = {"patience": None, "keep_best": False, "validate_every": epochs}
        return values | {"valid_batches": 8 if self.may_sample else None}

    @property
    def may_sample(self) -> bool:
        """Whether validation may use a sample of the rows.

        With weights it may not, because the sample could miss every row whose weight is above 0.
        """
        return not self.model.weighted or self.train.is_streamed

    # The update. Apart from the rule, these are chosen only if the caller has not set the rate.

    @cached_property
    def rule(self) -> str:
        if self.call.algo in RULES:
            return self.call.algo
        may_whiten = _fits_targets_in_stages(self.algorithm) and self.prefers_whitened
        usual = "whitened" if may_whiten and _RULE_OPTIONS.isdisjoint(self.given) else "rmsprop"
        return str(self.given.get("subalgo", usual))

    @cached_property
    def momentum(self) -> float:
        usual = _MOMENTUM if self.rule in ("rmsprop", "sgd", "nag") else 0.0
        return float(self.given.get("momentum", usual))

    @cached_property
    def schedule(self) -> Any:
        """A long run halves its rate whenever validation stalls, and a short one follows a cosine.

        If ``epochs`` is given, the rate is constant where possible, so that a resumed call can add
        more epochs.
        """
        if "schedule" in self.given:
            return self.given["schedule"]
        if "plateau_patience" in self.given or not self.epochs:
            return "plateau"
        if "epochs" in self.given:
            is_length_known = self.train.length or not self.train.has_passes
            return None if self.may_average or not is_length_known else "cosine"
        return "cosine" if self.epochs < 30 or self.has_short_stages else "plateau"

    @property
    def may_average(self) -> bool:
        """Whether weights may be averaged. Batch norm's statistics would not fit the average."""
        return all(param.role is not Role.BUFFER for param in self.model.network.used_params)

    def _update(self) -> Values:
        values: Values = {"schedule": self.schedule, "momentum": self.momentum}
        # A cosine schedule smooths the final weights as an average does, and needs no memory.
        values["average"] = 0.999 if self.may_average and self.schedule != "cosine" else 0.0
        if self.rule in ("rmsprop", "adagrad"):
            # A loss is a mean over the outputs, so with many the usual epsilon swamps the gradient.
            outputs = 1 if self.model.has_labels else self.model.output_size
            values["rms_regularizer"] = _rounded(max(1e-8 / outputs**2, 1e-16))
        if self.rule in ("rmsprop", "adam", "adamw"):
            values["warmup_steps"] = min(30, max(10, self.updates_per_pass))
        if "learning_rate" not in RULES[self.rule].options:
            return values
        factor = 1 - self.momentum  # Momentum lengthens the steps by the inverse of this.
        factor *= 0.2 if self.has_gentle_stages else 1
        if self.is_polishing:  # A short run has no time to recover from large steps.
            factor *= min(max(0.04, self.updates / 1500), 0.4)
        factor *= 3 if self.has_whitened_stages else 1
        steps = {layer.name: usual_step(layer, self.rule) for layer in self.layers}
        if self.algorithm.has_output_heads and self.hidden:
            # The heads learn at the output layer's rate, so that has to suit the widest of them.
            last = self.layers[-1]
            steps[last.name] = usual_step(last, self.rule, max(map(self._head_inputs, self.hidden)))
        rates = {name: _rounded(factor * step) for name, step in steps.items()}
        is_one_rate = len(set(rates.values())) == 1
        return values | {"learning_rate": min(rates.values()) if is_one_rate else rates}

    def _head_inputs(self, layer: Layer) -> int:
        shape = self.shapes[layer.out]
        is_flattened = len(shape) != len(self.shapes[self.layers[-1].out])
        return math.prod(shape) if is_flattened and None not in layer.output_shape else shape[-1]

    def _decay(self) -> Values:
        """Choose the weight decay.

        It is stronger with few rows and many inputs, where a net could learn the noise. The
        whitened rule needs it for another reason: its steps stay within the span of the data, so
        only decay removes the rest of the random starting weights.
        """
        has_own = "weight_l2" in self.given or "weight_decay" in self.given
        if not self.given.get("decoupled_weight_decay", not has_own):
            return {}
        if self.rule == "whitened":
            decay = min(0.1, 20 / self.updates_per_pass)  # The start fades in a third of a pass.
            # A classifier needs large weights to make confident predictions.
            decay /= 4 if self.model.is_classifier else 1
            return {"weight_decay": _rounded(decay)} if self.has_whitened_stages else {}
        if self.rule not in ("rmsprop", "adam", "adamw"):
            return {}
        inputs = 8 if self.model.is_autoencoder else math.prod(self.train.shape)
        decay = 0.3 * min(1, 5000 / self.rows) * min(math.sqrt(inputs / 8), 4)
        return {
            "decoupled_weight_decay": True,
            "weight_decay": _rounded(decay / (1 - self.momentum)),
        }

    def _dropout(self) -> Values:
        """Choose dropout for a classifier that sees its rows often, and could overfit them."""
        is_long = "epochs" not in self.given and self.updates >= 8 * self.updates_per_pass
        is_wanted = self.model.is_classifier and self.call.algo in RULES and not self.is_deep
        if not (is_long and is_wanted and self.valid and _NOISE.isdisjoint(self.given)):
            return {}
        names = [x.name for x in self.hidden if x.spec.form == "ff" and x.size >= 64]
        if len(names) == len(self.model.network.hidden):
            return {"hidden_dropout": 0.15}
        return {"dropout": dict.fromkeys(names, 0.15)}
