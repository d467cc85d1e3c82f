"""Estimators for scikit-learn's pipelines, grid searches and cross-validation."""

import contextlib
import copy
import functools
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import algorithms
from .core.errors import ConfigurationError, DataError, TrainingWarning, extra, warn
from .models import Classifier, Regressor
from .network.carried import CarriedRule
from .optim.rules import RULES
from .options import checks
from .options.groups import Overrides, Saving, Staging

extra("sklearn", "sklearn")

from scipy import sparse  # noqa: E402
from sklearn.base import (  # noqa: E402
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import (  # noqa: E402
    check_array,
    check_consistent_length,
    check_random_state,
    check_X_y,
    column_or_1d,
)
from sklearn.utils.multiclass import check_classification_targets, is_multilabel  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["LayerwiseClassifier", "LayerwiseRegressor"]

_FEATURES = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}
_PRETRAINING = [
    x for each in algorithms.ALGORITHMS.values() for x in (each.name, *each.other_names)
]
_SECONDS = checks.optional(checks.seconds)
_OF_STAGES = [field.name for field in (*fields(Staging), *fields(Overrides))]
_OF_STAGES.append("keep_stages")
_OF_SAVING = [field.name for field in fields(Saving) if field.name not in _OF_STAGES]
_EPOCHS_PER_STAGE_EPOCH = 5
_CALLS_AT_FULL_RATE, _ROWS_AT_FULL_RATE = 10, 32
_ROWS_TO_SCALE_BY = 100


class _Rows(NamedTuple):
    """Checked data: the labelled rows, and beside them all rows if some have no label."""

    x: Any
    y: NDArray[Any]
    weights: NDArray[np.float64] | None
    with_unlabelled: tuple[Any, ...] | None = None

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.x, self.y) if self.weights is None else self[:3]


class _Stream(NamedTuple):
    """What one call of ``partial_fit`` leaves to the next. Pickles name this class."""

    updates: int = 0
    tensors: dict[str, Any] = {}  # noqa: RUF012  The rule's state. It is never mutated.
    first_rows: tuple[_Rows, ...] | None = ()  # None once the scaling is final.


@dataclass(eq=False, repr=False)  # Only for __init__: the rest stays scikit-learn's.
class _Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """The parameters and the training that both estimators share."""

    _model: ClassVar[type[Regressor] | type[Classifier]]

    _stream = _Stream(first_rows=None)

    hidden_layer_sizes: int | Sequence[int] = (100,)
    random_state: Any = None
    _: KW_ONLY
    activation: str = "relu"
    pretrain: str | None = "layerwise"
    algo: str = "rmsprop"
    learning_rate: float | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    batch_size: int | str = "auto"
    epochs: int | None = None
    validation_fraction: float | None = None
    device: Any = "auto"
    memory_budget: int | str | None = None
    options: Mapping[str, Any] | None = None
    unlabelled: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _rows(self, X: Any, y: Any, sample_weight: Any, reset: bool, **of_y: bool) -> _Rows:
        """Check the data, and set apart the rows that are marked as unlabelled."""
        if (mark := self.unlabelled) is None or y is None:
            x, y = validate_data(self, X, y, reset=reset, multi_output=True, **of_y, **_FEATURES)
            weights = None if sample_weight is None else _weights(sample_weight, x)
            return _Rows(x, y.toarray() if hasattr(y, "toarray") else y, weights)
        whole, (y, kept) = validate_data(self, X, reset=reset, **_FEATURES), self._marked(y)
        check_consistent_length(whole, y)
        if not kept.any():
            raise DataError(f"every row is marked as unlabelled, by {mark!r}.")
        x, y = check_X_y(whole[kept], y[kept].tolist(), multi_output=True, **of_y, **_FEATURES)
        if sample_weight is None:
            return _Rows(x, y, None, None if kept.all() else (whole,))
        weights = _weights(sample_weight, whole)
        return _Rows(x, y, weights[kept], None if kept.all() else (whole, kept, weights))

    def _marked(self, y: Any) -> tuple[NDArray[Any], Any]:
        """Return the labels as objects, and whether each row has one."""
        mark, labels = self.unlabelled, np.asarray(y, object)

        def is_mark(label: Any) -> bool:
            if label is None or type(label).__name__ == "NAType" or label != label:
                return bool(mark != mark)
            return bool(label == (str(mark) if isinstance(label, str) else mark))

        is_marked = np.fromiter(map(is_mark, labels.flat), bool).reshape(len(labels), -1)
        return labels, ~is_marked.all(axis=1)

    def _with_labels(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """Return the arguments of ``score``, less the unlabelled rows."""
        if self.unlabelled is None:
            return X, y, sample_weight
        labels, kept = self._marked(y)
        weights = None if sample_weight is None else np.asarray(sample_weight)[kept]
        x = X if hasattr(X, "shape") else np.asarray(X)
        return x[kept], labels[kept].tolist(), weights

    def _new_net(self, rows: _Rows, outputs: int, loss: str | None = None) -> Any:
        activation = "linear" if self.activation == "identity" else self.activation
        hidden = [(size, activation) for size in np.atleast_1d(self.hidden_layer_sizes).tolist()]
        net = self._model(
            [rows.x.shape[1], *hidden, outputs],
            loss,
            weighted=rows.weights is not None,
            rng=check_random_state(self.random_state).randint(2**31 - 1),
            device=self.device,
            dtype="float64" if _needs_float64(rows.y) else rows.x.dtype.name,
            memory_budget=self.memory_budget,
        )
        if (names := getattr(self, "feature_names_in_", None)) is not None:
            net._state.preprocessor = net._state.preprocessor.with_names(tuple(names), None)
        return net

    def _trained(self, net: Any, rows: _Rows, classes: Any = None) -> Any:
        """Pretrain the net if it is deep enough or has unlabelled rows, and then finetune it."""
        options = self._options(classes)
        self._stream = _Stream(first_rows=None)
        staged = checks.checked(
            "pretrain", self.pretrain, checks.optional(checks.one_of(*_PRETRAINING))
        )
        is_unsupervised = staged and not algorithms.named(staged).uses_targets
        everything = rows.with_unlabelled if is_unsupervised else None
        if rows.with_unlabelled and not everything:
            warn("the unlabelled rows are left out. To learn from them, give pretrain='pretrain'.")
        limit = checks.checked("time_limit", options.get("time_limit"), _SECONDS)
        started = time.monotonic()
        with self._without_idle_warnings(options):
            if staged and len(net.layers) > (2 if everything else 3):
                own = _without(options, _OF_SAVING) | {"time_limit": limit and limit / 2}
                if isinstance(epochs := own.get("epochs"), int):
                    own["epochs"] = -(-epochs // _EPOCHS_PER_STAGE_EPOCH)
                if self.algo != "rmsprop":
                    own.setdefault("subalgo", self.algo)
                own |= algorithms.named(staged).defaults_if_scaled  # The estimators always scale.
                net.pretrain(everything or rows.parts, self.validation_fraction, staged, **own)
            left = limit and max(limit - (time.monotonic() - started), 1e-9)
            own = _without(options, _OF_STAGES) | {"time_limit": left}
            return net.finetune(rows.parts, self.validation_fraction, self.algo, **own)

    def _pass_over(self, net: Any, rows: _Rows, classes: Any = None) -> Any:
        """Train the net for one epoch, and return it. The rule goes on from the last call.

        A stream has no end to plan for, so the rate falls from call to call. It is also lower for
        a call with few rows, whose gradient is noisy.
        """
        factor = min(1.0, _CALLS_AT_FULL_RATE / (1 + len(net.history))) ** 0.5
        factor *= min(1.0, len(rows.y) / _ROWS_AT_FULL_RATE) ** 0.5
        once = {"epochs": 1, "schedule": lambda _: factor, "valid_batches": 1, "keep_best": False}
        plain = {"warmup_steps": 0, "average": False}
        options = plain | _without(self._options(classes), [*_OF_STAGES, *_OF_SAVING]) | once
        state, stream = net._state, self._stream if hasattr(self, "net_") else _Stream()
        first_rows = _rescaled(net, stream.first_rows, rows)
        state.weighted = rows.weights is not None
        state.carried_rule = rule = CarriedRule(state.spare_place, stream.updates, stream.tensors)
        try:
            with self._without_idle_warnings(options):
                warnings.filterwarnings("ignore", ".* no better than its start", TrainingWarning)
                net.finetune(rows.parts, None, self.algo, **options)
        finally:
            state.carried_rule = None
        self._stream = _Stream(rule.updates, rule.tensors, first_rows)
        return net

    @contextlib.contextmanager
    def _without_idle_warnings(self, options: Mapping[str, Any]) -> Iterator[None]:
        """Hide warnings about options that only one of the two calls has a use for."""
        rules = (RULES.get(checks.word(x)) for x in (self.algo, options.get("subalgo")))
        used = [name for rule in rules if rule for name in rule.options]
        with warnings.catch_warnings():
            for name in used:
                warnings.filterwarnings("ignore", f"{name} has no effect with the rule")
            for name in "class_weight", "label_smoothing", "metrics", "select_by", "hidden_dropout":
                warnings.filterwarnings("ignore", f"{name} has no effect with algo")
            yield

    def _options(self, classes: Any) -> dict[str, Any]:
        """Return the training options that the parameters give. The model chooses the others."""
        if not isinstance(self.options, Mapping | None):
            raise ConfigurationError(f"options must be a dict or None, not {self.options!r}.")
        given = dict(self.options or {})
        if isinstance(weights := given.get("class_weight"), Mapping) and classes is not None:
            places = {label: place for place, label in enumerate(classes.tolist())}
            # As in scikit-learn, it may name a class that a fold lacks if it names all the others.
            for label in weights.keys() - places.keys() if places.keys() - weights.keys() else ():
                raise ConfigurationError(
                    f"class_weight has the label {label!r}, and y has not. To allow that, give a "
                    "weight for every class."
                )
            given["class_weight"] = {places[x]: weights[x] for x in places if x in weights}
        if isinstance(scores := given.get("metrics"), Mapping) and classes is not None:
            given["metrics"] = {name: _on_labels(score, classes) for name, score in scores.items()}
        epochs = given.pop("max_updates", self.epochs)
        options = {
            "epochs": checks.checked("epochs", epochs, checks.optional(checks.whole(1))),
            "batch_size": None if self.batch_size == "auto" else self.batch_size,
            "learning_rate": given.pop("lr", self.learning_rate),
            "weight_decay": self.weight_decay,
            "decoupled_weight_decay": None if self.weight_decay is None else True,
            "hidden_dropout": self.dropout,
            "progress": False,
        }
        return {name: value for name, value in options.items() if value is not None} | given

    def _checked(self, x: Any) -> Any:
        check_is_fitted(self, "net_")
        return validate_data(self, x, reset=False, **_FEATURES)

    def transform(self, X: Any) -> NDArray[Any]:
        """Return the last hidden layer's outputs, as (rows, units)."""
        x = self._checked(X)
        features: NDArray[Any] = self.net_.encode(x, -2)
        return features

    @property
    def _n_features_out(self) -> int:
        return int(self.net_.layers[-2].size)

    @property
    def loss_curve_(self) -> list[float]:
        """The training loss of each epoch, pretraining included."""
        return [row["train"]["loss"] for row in self.net_.history]


def _rescaled(net: Any, earlier: tuple[_Rows, ...] | None, rows: _Rows) -> tuple[_Rows, ...] | None:
    """Scale the net by all rows so far, while those are few. Return them if they still are.

    A first call of one row shows no spread, and one of a few rows may show a false one.
    """
    if earlier is None:
        return None
    before = sum(len(each.y) for each in earlier)
    total = before + len(rows.y)
    is_final, calls = total >= _ROWS_TO_SCALE_BY, (*earlier, rows)
    if earlier and (is_final or total.bit_length() > before.bit_length()):
        x = sparse.vstack([sparse.csr_matrix(each.x) for each in calls], "csr")
        y = np.concatenate([each.y.reshape(len(each.y), *rows.y.shape[1:]) for each in calls])
        weights = [np.ones(len(x.y)) if x.weights is None else x.weights for x in calls]
        state, sizes = net._state, [net.layers[0].size, net.layers[-1].size]
        probe = type(net)(sizes, state.losses[0].name, True, dtype=state.dtype, device="cpu")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TrainingWarning)
            probe.finetune((x, y, np.concatenate(weights)), epochs=1, progress=False)
        found = probe._state.preprocessor
        scales = {"input_scale": found.input_scale, "target_scale": found.target_scale}
        state.preprocessor = replace(state.preprocessor, **scales)
    return None if is_final else copy.deepcopy(calls)  # The caller may reuse its arrays.


def _without(options: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _on_labels(score: Any, classes: NDArray[Any]) -> Any:
    """Return a metric that gets the caller's labels, where the net has their places."""

    @functools.wraps(score)
    def labelled(*parts: NDArray[Any]) -> Any:
        return score(*(classes[x] if x.ndim == 1 and x.dtype.kind == "i" else x for x in parts))

    return labelled if callable(score) else score


def _numbered(rows: _Rows, classes: NDArray[Any]) -> _Rows:
    """Return the rows with each label's place among the classes."""
    if rows.y.ndim > 1:
        return rows
    if len(strays := np.setdiff1d(rows.y, classes)):
        raise DataError(f"y has the label {strays[0]!r}, which is not among {classes!r}.")
    return rows._replace(y=np.searchsorted(classes, rows.y))


def _needs_float64(y: NDArray[Any]) -> bool:
    """Return whether targets, such as dates, vary too little beside their size for float32."""
    return y.dtype == np.float64 and bool((y.std(axis=0) < 1e-3 * abs(y.mean(axis=0))).any())


def _weights(given: Any, x: Any) -> NDArray[np.float64]:
    given = np.full(x.shape[0], given) if np.isscalar(given) else given
    weights: NDArray[np.float64] = check_array(
        given, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    check_consistent_length(x, weights)
    if weights.ndim != 1:
        raise DataError(f"sample_weight must have one number a row, not shape {weights.shape}.")
    if not weights.any():
        raise DataError("every sample weight is zero, so there is nothing to learn.")
    return weights


class LayerwiseRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn regressor. It standardizes the features and the targets.

    After ``fit``, ``net_`` is the ``Regressor``.

    :param hidden_layer_sizes: The width of each hidden layer.
    :param random_state: As elsewhere in scikit-learn.
    :param activation: That of the hidden layers.
    :param pretrain: The algorithm that runs first if there are two hidden layers or more. Given
        ``epochs``, each of its stages has a fifth of them. ``None`` leaves it out.
    :param algo: The update rule.
    :param learning_rate: By default, this and the next five are chosen as in ``finetune``.
    :param weight_decay: It is decoupled, under any rule.
    :param dropout: The rate of dropout on the hidden layers.
    :param batch_size: The rows of a batch.
    :param epochs: The most passes over the data.
    :param validation_fraction: The share of the rows to hold out.
    :param device: Any torch device. ``"auto"`` takes CUDA, then MPS, then the CPU.
    :param memory_budget: The most memory on the device, in bytes or as ``"4GB"``.
    :param options: A dict of any other training options. Those of stages go to pretraining, and
        those of saving to the rest.
    :param unlabelled: Rows with this label, such as -1 or NaN, serve only unsupervised pretraining,
        which a net with one hidden layer then gets too.
    """

    _model = Regressor

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LayerwiseRegressor":
        """Train a new net, and return the estimator. ``y`` has one target a row, or several."""
        rows = self._rows(X, y, sample_weight, reset=True, y_numeric=True)
        outputs = 1 if rows.y.ndim == 1 else rows.y.shape[1]
        self.net_, self.n_outputs_ = self._trained(self._new_net(rows, outputs), rows), outputs
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LayerwiseRegressor":
        """Make one pass over these rows, and return the estimator. The first 100 set the scale."""
        net = getattr(self, "net_", None)
        rows = self._rows(X, y, sample_weight, reset=net is None, y_numeric=True)
        outputs = 1 if rows.y.ndim == 1 else rows.y.shape[1]
        net = net or self._new_net(rows, outputs)
        self.net_, self.n_outputs_ = self._pass_over(net, rows), outputs
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the rows that have targets."""
        return float(super().score(*self._with_labels(X, y, sample_weight)))

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the predictions: (rows,) for one target, and otherwise (rows, targets)."""
        x = self._checked(X)
        return self._like_targets(self.net_.predict(x))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return ``(lower, upper)``, calibrated on the rows that ``fit`` held out."""
        x = self._checked(X)
        lower, upper = self.net_.predict_interval(x, coverage)
        return self._like_targets(lower), self._like_targets(upper)

    def calibrate(self, X: Any, y: Any) -> "LayerwiseRegressor":
        """Base the intervals on these rows instead, which must not have trained."""
        check_is_fitted(self, "net_")
        weights = 1.0 if self.net_._state.weighted else None
        self.net_.calibrate(self._rows(X, y, weights, reset=False, y_numeric=True).parts)
        return self

    def _like_targets(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[:, 0] if self.n_outputs_ == 1 else values


class LayerwiseClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn classifier, for one label a row, or rows of 0 and 1 for several.

    It takes the parameters of :class:`LayerwiseRegressor`. After ``fit``, ``net_`` is the
    ``Classifier``, whose labels are positions in ``classes_``.
    """

    _model = Classifier

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LayerwiseClassifier":
        """Train a new net, and return the estimator."""
        rows = self._labelled(X, y, sample_weight, reset=True)
        classes, net = self._start(rows, rows.y)
        self.net_ = self._trained(net, _numbered(rows, classes), classes)
        self.classes_, self._label_dtype = classes, rows.y.dtype
        return self

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None
    ) -> "LayerwiseClassifier":
        """Make one pass over these rows, and return the estimator.

        The first 100 rows set the scaling. A first call needs all the ``classes``, unless rows have
        several labels.
        """
        net = getattr(self, "net_", None)
        rows = self._labelled(X, y, sample_weight, reset=net is None)
        if classes is not None and self.unlabelled is not None:
            labels, kept = self._marked(classes)
            classes = labels[kept].tolist()
        if net is None and classes is None and rows.y.ndim == 1:
            raise DataError("classes must be passed on the first call to partial_fit.")
        known, net = (self.classes_, net) if net else self._start(rows, classes)
        if (
            classes is not None
            and rows.y.ndim == 1
            and not np.array_equal(np.unique(classes), known)
        ):
            raise DataError(f"classes is {classes!r}, but the estimator's are {known!r}.")
        self.net_ = self._pass_over(net, _numbered(rows, known), known)
        self.classes_, self._label_dtype = known, rows.y.dtype
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the rows that have labels."""
        return float(super().score(*self._with_labels(X, y, sample_weight)))

    def _labelled(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> _Rows:
        rows = self._rows(X, y, sample_weight, reset)
        check_classification_targets(rows.y)
        return rows if is_multilabel(rows.y) else rows._replace(y=column_or_1d(rows.y, warn=True))

    def _start(self, rows: _Rows, labels: Any) -> tuple[NDArray[Any], Any]:
        """Return the classes and a new net."""
        classes = np.unique(labels) if rows.y.ndim == 1 else np.arange(rows.y.shape[1])
        if len(classes) < 2:
            raise DataError(
                f"y has only one class, {classes[0]!r}; a classifier needs two or more."
            )
        return classes, self._new_net(rows, len(classes), "xe" if rows.y.ndim == 1 else "bce")

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most likely of ``classes_`` for each row, or rows of 0 and 1."""
        x = self._checked(X)
        found: NDArray[Any] = self.net_.predict(x)
        return self.classes_[found] if found.ndim == 1 else found.astype(self._label_dtype)

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return probabilities as (rows, classes), in the order of ``classes_``."""
        x = self._checked(X)
        probabilities: NDArray[Any] = self.net_.predict_proba(x)
        return probabilities

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithm of ``predict_proba``, finite even where that rounds to 0."""
        x = self._checked(X)
        logits = self.net_.predict_logit(x)
        if not self.net_._state.has_labels:
            return np.asarray(-np.logaddexp(0, -logits))
        logs: NDArray[Any] = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return logs
