"""Estimators for scikit-learn's pipelines, grid searches and cross-validation."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .errors import ConfigurationError, DataError, extra
from .models import Classifier, Regressor
from .optim.rules import RULES
from .options import checks
from .options.groups import Overrides, Saving, Staging

extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_array, check_consistent_length, check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["LayerwiseClassifier", "LayerwiseRegressor"]

_FEATURES = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}
_BATCH_SIZE, _USUAL_UPDATES = 200, 2000
_STAGED = checks.one_of("layerwise", "supervised", "pretrain", "unsupervised", "local")
_OF_STAGES = [field.name for field in (*fields(Staging), *fields(Overrides))]
_OF_SAVING = [field.name for field in fields(Saving)]
_MIN_EPOCHS, _MAX_EPOCHS = 20, 200
_LEARNING_RATE = 1e-2
_EPOCHS_PER_STAGE_EPOCH = 5


@dataclass(eq=False, repr=False)  # Only for __init__: the rest stays scikit-learn's.
class _Estimator(BaseEstimator):  # type: ignore[misc]
    """The parameters and the training that both estimators share."""

    _model: ClassVar[type[Regressor] | type[Classifier]]

    hidden_layer_sizes: int | Sequence[int] = (100,)
    random_state: Any = None
    _: KW_ONLY
    activation: str = "relu"
    pretrain: str | None = "layerwise"
    algo: str = "adamw"
    learning_rate: float = _LEARNING_RATE
    weight_decay: float = 0.3
    dropout: float = 0.0
    batch_size: int | str = "auto"
    epochs: int | None = None
    validation_fraction: float | None = None
    device: Any = "auto"
    memory_budget: int | str | None = None
    options: Mapping[str, Any] | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _trained(self, x: Any, y: NDArray[Any], outputs: int, sample_weight: Any) -> Any:
        """Build a model, pretrain it if it is deep enough, finetune it and return it."""
        activation = "linear" if self.activation == "identity" else self.activation
        hidden = [(size, activation) for size in np.atleast_1d(self.hidden_layer_sizes).tolist()]
        data = (x, y) if sample_weight is None else (x, y, _weights(sample_weight, x))
        net = self._model(
            [x.shape[1], *hidden, outputs],
            weighted=sample_weight is not None,
            rng=check_random_state(self.random_state).randint(2**31 - 1),
            device=self.device,
            dtype="float64" if _needs_float64(y) else x.dtype.name,
            standardize=True,
            memory_budget=self.memory_budget,
        )
        options = self._options(x.shape[0])
        is_staged = checks.checked("pretrain", self.pretrain, checks.optional(_STAGED))
        with warnings.catch_warnings():
            # Both calls get all options, and the caller may not have chosen the learning rate.
            rules = (RULES.get(checks.word(x)) for x in (self.algo, options.get("subalgo")))
            used = [name for rule in rules if rule for name in rule.options]
            for name in used + ["learning_rate"] * (self.learning_rate == _LEARNING_RATE):
                warnings.filterwarnings("ignore", f"{name} has no effect with the rule")
            if is_staged and len(hidden) > 1:
                epochs = options["epochs"] and -(-options["epochs"] // _EPOCHS_PER_STAGE_EPOCH)
                own = _without(options, _OF_SAVING) | {"epochs": epochs}
                own.setdefault("subalgo", self.algo)
                net.pretrain(data, self.validation_fraction, str(self.pretrain), **own)
            own = _without(options, _OF_STAGES)
            return net.finetune(data, self.validation_fraction, self.algo, **own)

    def _options(self, rows: int) -> dict[str, Any]:
        """Return the training options that the parameters stand for, on data of ``rows`` rows."""
        if not isinstance(self.options, Mapping | None):
            raise ConfigurationError(f"options must be a dict or None, not {self.options!r}.")
        given, count = dict(self.options or {}), checks.optional(checks.whole(1))
        size = _BATCH_SIZE if self.batch_size == "auto" else self.batch_size
        size = checks.checked("batch_size", size, checks.whole(0)) or rows
        usual = min(max(_USUAL_UPDATES // -(-rows // size), _MIN_EPOCHS), _MAX_EPOCHS)
        epochs = checks.checked("epochs", self.epochs, count) or usual
        epochs = given.pop("epochs", given.pop("max_updates", epochs))
        epochs = checks.checked("epochs", epochs, count)
        options = {
            "epochs": epochs,
            "batch_size": size,
            "learning_rate": self.learning_rate,
            "schedule": "cosine" if epochs else None,
            "hidden_dropout": self.dropout,
            "progress": False,
        }
        if str(self.algo).lower() == "adamw":
            options["weight_decay"] = self.weight_decay
        if epochs and self.validation_fraction is None and "patience" not in given:
            options |= {"validate_every": epochs, "patience": None, "keep_best": False}
        return options | given

    def _checked(self, x: Any) -> Any:
        check_is_fitted(self, "net_")
        return validate_data(self, x, reset=False, **_FEATURES)

    @property
    def loss_curve_(self) -> list[float]:
        """The training loss of each epoch, pretraining included."""
        return [row["train"]["loss"] for row in self.net_.history]


def _without(options: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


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

    ``docs/sklearn.rst`` describes the parameters. After ``fit``, ``net_`` is the ``Regressor``.
    """

    _model = Regressor

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LayerwiseRegressor":
        """Train a new net, and return the estimator. ``y`` has one target a row, or several."""
        x, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_FEATURES)
        outputs = 1 if y.ndim == 1 else y.shape[1]
        self.net_, self.n_outputs_ = self._trained(x, y, outputs, sample_weight), outputs
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the predictions: (rows,) for one target, and otherwise (rows, targets)."""
        x = self._checked(X)
        predicted: NDArray[Any] = self.net_.predict(x)
        return predicted[:, 0] if self.n_outputs_ == 1 else predicted


class LayerwiseClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn classifier, for one label a row. It standardizes the features.

    ``docs/sklearn.rst`` describes the parameters. After ``fit``, ``net_`` is the ``Classifier``,
    whose labels are positions in ``classes_``.
    """

    _model = Classifier

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LayerwiseClassifier":
        """Train a new net, and return the estimator."""
        x, y = validate_data(self, X, y, **_FEATURES)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise DataError(
                f"y has only one class, {classes[0]!r}; a classifier needs two or more."
            )
        self.net_, self.classes_ = self._trained(x, labels, len(classes), sample_weight), classes
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most likely of ``classes_`` for each row."""
        x = self._checked(X)
        labels: NDArray[Any] = self.classes_[self.net_.predict(x)]
        return labels

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return probabilities as (rows, classes), in the order of ``classes_``."""
        x = self._checked(X)
        probabilities: NDArray[Any] = self.net_.predict_proba(x)
        return probabilities

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """Return the logarithm of ``predict_proba``, finite even where that rounds to 0."""
        x = self._checked(X)
        logits = self.net_.predict_logit(x)
        logs: NDArray[Any] = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return logs
