"""A trained model from outside scikit-learn, as a frozen classifier."""

from __future__ import annotations

import re
import sys
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from skunderspec._columns import naming_text_columns
from skunderspec._parameters import AUTO, Rule, check_parameter, integer, one_of
from skunderspec._rows import take_rows
from skunderspec._saving import Saved
from skunderspec._score_columns import are_probabilities, read_scores
from skunderspec._tensors import from_tensor
from skunderspec.calibration import _libraries

# Room for rounding in a model that computes in half precision.
_SUM_TOLERANCE = 1e-2
_TINY = np.finfo(np.float64).tiny


def _returns_logits(adapter: ModelAdapter) -> bool:
    model = adapter.model
    if adapter.output != "auto":
        return adapter.output == "logit"
    if _is_module(model):
        return not (_libraries.is_keras(model) and _libraries.keras_gives_probabilities(model))
    if _libraries.is_raw_catboost_classifier(model):
        return True
    return hasattr(model, "decision_function") and not hasattr(model, "predict_proba")


def _is_module(model: Any) -> bool:
    # Whoever holds a module has loaded torch already; nobody else should have to.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def _names_a_dtype(value: Any) -> bool:
    return bool(
        re.fullmatch(r"(torch\.)?(bool|u?int8|int(16|32|64)|b?float16|float(32|64))", str(value))
    )


def _are_classes(value: Any) -> bool:
    return np.ndim(value) == 1 and len(set(value)) == len(value) >= 2


class ModelAdapter(Saved, ClassifierMixin, BaseEstimator):
    """Present a Booster, a torch module or a function as a frozen classifier.

    The model is never trained, copied or changed, and the adapter needs no ``fit``.

    Parameters
    ----------
    model : object
        An XGBoost or LightGBM ``Booster``, a CatBoost, torch or Keras model, a classifier, a
        function of ``X``, or any object with a ``predict`` method. It returns scores of shape
        (n_samples,) or (n_samples, 1) for the second of two classes, or else (n_samples,
        n_classes). A Booster that stopped early uses the trees up to its best round.
    classes : array-like of shape (n_classes,), default=(0, 1)
        The labels, in the order of the model's columns. Where the model has the same labels in
        another order, they are matched by name. The default gives way to a model's ``classes_``.
        scikit-learn's scorers of probabilities, such as "roc_auc", take the labels to be sorted,
        and misread any other order. This package's scorers do not.
    output : {"auto", "probability", "logit"}, default="auto"
        What the model returns. "auto" means logits from a torch module, unless it ends in a
        sigmoid or a softmax, and from a classifier with only ``decision_function``. It means
        probabilities from anything else. Use "logit" for any unbounded score.
    batch_size : int, default=1024
        The rows that a torch module gets at once. It runs in evaluation mode, without gradients,
        on its own device. Other models get ``X`` whole and untouched.
    input_dtype : "auto" or the name of a type, default="auto"
        What a torch module's inputs are cast to, such as "int64" for token ids. "auto" is the type
        of its weights, but integers stay integers in a mapping, in a Dataset, and for an
        embedding.

    Notes
    -----
    For a torch module, ``X`` may also be a mapping of arrays, which become the keyword arguments
    of ``forward``, or a Dataset, which is read a batch at a time; of pairs the first part is
    taken. The module may be exported or quantised, and return a tensor, a tuple that starts with
    one, or a mapping with "logits".

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        ``classes`` as an array.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.calibration import ModelAdapter
    >>> model = ModelAdapter(lambda X: X[:, 0] - X[:, 1], classes=["well", "ill"], output="logit")
    >>> model.predict_proba(np.array([[2.0, 1.0], [0.0, 3.0]])).round(2)
    array([[0.27, 0.73],
           [0.95, 0.05]])
    """

    _rules = {  # noqa: RUF012
        "model": Rule(
            "a Booster, a torch module, a function or an object with a predict method",
            lambda value: (
                callable(value) or hasattr(value, "predict") or hasattr(value, "predict_proba")
            ),
        ),
        "classes": Rule("a list of two or more distinct labels", _are_classes),
        "output": AUTO | one_of("probability", "logit"),
        "batch_size": integer(1),
        "input_dtype": AUTO | Rule("the name of a type, such as 'int64'", _names_a_dtype),
    }

    def __init__(
        self,
        model: Any,
        *,
        classes: ArrayLike = (0, 1),
        output: str = "auto",
        batch_size: int = 1024,
        input_dtype: Any = "auto",
    ) -> None:
        self.model = model
        self.classes = classes
        self.output = output
        self.batch_size = batch_size
        self.input_dtype = input_dtype

    @property
    def classes_(self) -> np.ndarray:
        is_default = isinstance(self.classes, tuple) and self.classes == (0, 1)
        own = _libraries.own_classes(self.model) if is_default else None
        return np.asarray(self.classes if own is None else own)

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Check the parameters, and leave the model as it is."""
        for name, rule in self._rules.items():
            check_parameter(f"The {name} parameter of ModelAdapter", getattr(self, name), rule)
        return self

    @available_if(_returns_logits)
    def decision_function(self, X: Any) -> np.ndarray:
        """The model's logits: (n_samples,) for two classes, else (n_samples, n_classes)."""
        logits = self._scores(X)
        if logits.shape[1] == 2:
            return logits[:, 1] - logits[:, 0]
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """The model's probabilities, of shape (n_samples, n_classes)."""
        if _returns_logits(self):
            logits = self.decision_function(X)
            return softmax(logits, axis=1) if logits.ndim == 2 else expit(np.c_[-logits, logits])
        scores = self._scores(X)
        probabilities = np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores
        if are_probabilities(scores) and _libraries.is_one_vs_all(self.model):
            probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)
        sums = probabilities.sum(axis=1)
        if np.isfinite(sums).all() and (
            not are_probabilities(probabilities) or np.abs(sums - 1).max() > _SUM_TOLERANCE
        ):
            remedy = 'Pass output="logit" to ModelAdapter.'
            if are_probabilities(scores):
                remedy = "If each is one class against the rest, divide each row by its sum."
            raise ValueError(
                f"The model returned scores from {scores.min():.3g} to {scores.max():.3g} that "
                f"are not probabilities that sum to 1. {remedy}"
            )
        return probabilities.clip(0, 1)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row, of shape (n_samples,)."""
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def _scores(self, X: Any) -> np.ndarray:
        self.fit()
        with naming_text_columns(X):
            output = from_tensor(self._run(X))
        scores, n_classes = np.asarray(output, dtype=np.float64), len(self.classes_)
        if scores.shape[1:] not in ([(), (1,), (2,)] if n_classes == 2 else [(n_classes,)]):
            raise ValueError(
                f"The model returned scores of shape {scores.shape}, but classes has {n_classes} "
                "labels. Pass ModelAdapter the label of each column, as in classes=range(3)."
            )
        scores = read_scores(output, self.classes_, "the model's output").reshape(len(scores), -1)
        columns = _libraries.columns_of_classes(self.model, self.classes_)
        if columns is None:
            return scores
        if scores.shape[1] == 1:
            scores = np.hstack([0 * scores if _returns_logits(self) else 1 - scores, scores])
        return scores[:, columns]

    def _run(self, X: Any) -> ArrayLike:
        model = self.model
        _libraries.check_feature_order(model, X)
        if _libraries.is_keras(model):
            return self._run_keras(X)
        if _is_module(model):
            from skunderspec.calibration._torch_modules import module_scores

            settings = self.batch_size, self.input_dtype
            return module_scores(model, X, *settings, as_logits=self.output == "auto")
        if not callable(model):
            X = _libraries.on_host(X)
        if _libraries.is_xgboost_booster(model):
            return _libraries.predict_xgboost(model, X)
        if hasattr(model, "decision_function") and _returns_logits(self):
            return _libraries.decision_function(model, X)
        if hasattr(model, "predict_proba"):
            probabilities = model.predict_proba(X)
            return (
                np.log(np.clip(probabilities, _TINY, 1)) if _returns_logits(self) else probabilities
            )
        if _libraries.gives_only_labels(model):
            raise ValueError(
                f"This {type(model).__name__} has neither predict_proba nor decision_function, so "
                "it gives labels and no scores. Pass a classifier that has one, in "
                "sklearn.frozen.FrozenEstimator, or pass model.predict to calibrate its labels."
            )
        return getattr(model, "predict", model)(X)

    def _run_keras(self, X: Any) -> np.ndarray:
        predict = partial(_libraries.predict_keras, self.model, batch_size=self.batch_size)
        if not (self.output == "auto" and _returns_logits(self)):
            return predict(X)
        from skunderspec.calibration._torch_modules import unsquashed

        return unsquashed(predict(X), self.model, lambda: predict(take_rows(X, np.arange(1))))

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.no_validation = tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags
