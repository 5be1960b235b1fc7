"""A trained model from outside scikit-learn, as a frozen classifier."""

from __future__ import annotations

import sys
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from skunderspec._parameters import AUTO, Rule, check_parameter, integer, one_of
from skunderspec._saving import Saved

# Room for rounding in a model that computes in half precision.
_SUM_TOLERANCE = 1e-2


def _returns_logits(adapter: ModelAdapter) -> bool:
    return adapter.output == "logit" or (adapter.output == "auto" and _is_module(adapter.model))


def _is_module(model: Any) -> bool:
    # Whoever holds a module has loaded torch already; nobody else should have to.
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def _are_classes(value: Any) -> bool:
    return np.ndim(value) == 1 and len(set(value)) == len(value) >= 2


class ModelAdapter(Saved, ClassifierMixin, BaseEstimator):
    """Present a Booster, a torch module or a function as a frozen classifier.

    The model is never trained, copied or changed, and the adapter needs no ``fit``.

    Parameters
    ----------
    model : object
        An XGBoost or LightGBM ``Booster``, a ``torch.nn.Module``, a function of ``X``, or any
        object with a ``predict`` method. It returns scores of shape (n_samples,) or
        (n_samples, 1) for the second of two classes, or else (n_samples, n_classes).
    classes : array-like of shape (n_classes,), default=(0, 1)
        The labels, in the order of the model's columns.
    output : {"auto", "probability", "logit"}, default="auto"
        What the model returns. "auto" means logits from a torch module and probabilities from
        anything else. Use "logit" for any unbounded score.
    batch_size : int, default=1024
        The rows that a torch module gets at once. It runs in evaluation mode, without gradients,
        on its own device. Other models get ``X`` whole and untouched.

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
            lambda value: callable(value) or hasattr(value, "predict"),
        ),
        "classes": Rule("a list of two or more distinct labels", _are_classes),
        "output": AUTO | one_of("probability", "logit"),
        "batch_size": integer(1),
    }

    def __init__(
        self,
        model: Any,
        *,
        classes: ArrayLike = (0, 1),
        output: str = "auto",
        batch_size: int = 1024,
    ) -> None:
        self.model = model
        self.classes = classes
        self.output = output
        self.batch_size = batch_size

    @property
    def classes_(self) -> np.ndarray:
        return np.asarray(self.classes)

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
        if probabilities.min() < 0 or np.abs(probabilities.sum(axis=1) - 1).max() > _SUM_TOLERANCE:
            raise ValueError(
                f"The model returned scores from {scores.min():.3g} to {scores.max():.3g} that "
                'are not probabilities. Pass output="logit" to ModelAdapter.'
            )
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row, of shape (n_samples,)."""
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def _scores(self, X: Any) -> np.ndarray:
        self.fit()
        scores = np.asarray(self._run(X), dtype=np.float64)
        n_classes = len(self.classes_)
        if scores.shape[1:] not in ([(), (1,), (2,)] if n_classes == 2 else [(n_classes,)]):
            raise ValueError(
                f"The model returned scores of shape {scores.shape}, but classes has {n_classes} "
                "labels. Pass ModelAdapter the label of each column, as in classes=range(3)."
            )
        return scores.reshape(len(scores), -1)

    def _run(self, X: Any) -> ArrayLike:
        if _is_module(self.model):
            return _run_module(self.model, X, self.batch_size)
        # XGBoost's Booster.predict takes only a DMatrix.
        if hasattr(self.model, "inplace_predict") and not hasattr(X, "num_row"):
            return self.model.inplace_predict(X)
        return getattr(self.model, "predict", self.model)(X)

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.no_validation = tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


def _run_module(module: Any, X: Any, batch_size: int) -> np.ndarray:
    torch = sys.modules["torch"]
    if issparse(X):
        X = X.tocsr()
    elif not torch.is_tensor(X):
        X = np.asarray(X)
    floats = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
    like = floats[0] if floats else torch.empty(0)
    embeds = any(
        isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) for part in module.modules()
    )

    def run(rows: Any) -> np.ndarray:
        batch = rows if torch.is_tensor(rows) else torch.tensor(_dense(rows))
        holds_ids = embeds and not batch.is_floating_point()
        batch = batch.to(like.device, torch.long if holds_ids else like.dtype)
        return module(batch).cpu().double().numpy()

    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            starts = range(0, X.shape[0], batch_size)
            outputs = [np.atleast_1d(run(X[start : start + batch_size])) for start in starts]
    finally:
        for part, was_training in modes:
            part.training = was_training
    return np.concatenate(outputs)


def _dense(rows: Any) -> np.ndarray:
    return rows.toarray() if issparse(rows) else np.ascontiguousarray(rows)
