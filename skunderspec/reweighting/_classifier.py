"""The estimator: it checks its input, runs the search for a shortcut, and fits the final model."""

from inspect import Parameter, signature
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags, check_random_state, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from skunderspec._columns import check_number_columns, naming_text_columns
from skunderspec._nn.wild_cells import without_wild_rows
from skunderspec._parameters import N_JOBS, NONE, RANDOM_STATE, Rule, fit_method
from skunderspec._rows import count_rows, take_rows
from skunderspec._saving import Saved
from skunderspec._validation import (
    check_groups,
    check_labels,
    check_sample_weight,
    find_classes,
    quote,
)
from skunderspec._warn import warn
from skunderspec.exceptions import EnvironmentWarning
from skunderspec.reweighting._refitter import Refitter, fit_first_steps, last_step
from skunderspec.reweighting._search import Check, find_shortcut

# The prior variance of the default model's log odds, which all features share.
_PRIOR_VARIANCE = 5


def _can_be_reweighted(model: Any) -> bool:
    last = last_step(model)
    if isinstance(last, type | FrozenEstimator) or not hasattr(last, "fit"):
        return False
    if any(hasattr(step, "fit_resample") for _, step in getattr(model, "steps", [])):
        return False
    if isinstance(last, BaseEstimator):
        tags = get_tags(last)
        if tags.estimator_type == "regressor" or tags.input_tags.pairwise:
            return False
    return hasattr(last, "predict") and any(
        name == "sample_weight" or parameter.kind is Parameter.VAR_KEYWORD
        for name, parameter in signature(last.fit).parameters.items()
    )


def _estimator_has(method: str) -> Any:
    def check(self: "ReweightedClassifier") -> bool:
        model = getattr(self, "estimator_", self.estimator)
        return model is None or hasattr(model, method)

    return available_if(check)


class ReweightedClassifier(Saved, ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Refit any classifier so that it does not lean on a shortcut that environments expose.

    A *shortcut* is a feature that predicts the label very well in some environments and less well
    in others. A model of the environments where it works best gets the rows wrong on which it
    fails. Those rows are *marked*, and the final fit gives them half of each class's weight.

    That happens only if cross-validation shows that the environments differ and that the refit
    helps. Otherwise the result is the plain ``estimator``. The idea is from Bao, Chang and
    Barzilay, "Predict then Interpolate". See :doc:`/reweighting`.

    Parameters
    ----------
    estimator : classifier or None, default=None
        Any classifier whose ``fit`` takes ``sample_weight``, or a Pipeline that ends in one. The
        earlier steps of a Pipeline are fitted once, on all rows, and only the last is reweighted.
        None is a logistic regression on standardised features, with ``C = 5 / n_features``. It
        leaves out a row with a wild value, such as 99999, with a ``DataScaleWarning``.
    n_jobs : int or None, default=None
        How many of the 4 folds are fitted at once. None is 1, and -1 uses every core.
    random_state : int, RandomState or None, default=None
        Seed of the folds and draws, and of an ``estimator`` that has no seed of its own.

    Attributes
    ----------
    estimator_ : classifier
        The final model.
    shortcut_found_ : bool
        Whether every check of ``evidence_`` passed. If not, ``estimator_`` is the plain model.
    evidence_ : DataFrame
        The ``value`` of each check, its ``limit``, and whether it ``passed``. Checks that were not
        reached are NaN.

        - ``p_value``: of the hypothesis that all environments are equally hard, class by class.
        - ``n_marked``: the number of marked rows. As many must be left unmarked.
        - ``plain_accuracy``: the plain model's held-out accuracy on the marked rows.
        - ``gain``: how much the refit raises it.
        - ``loss``: how much it lowers the accuracy on the other rows of the same environments.
    row_weights_ : ndarray of shape (n_samples,)
        The weights of the final fit. With no shortcut they are ``sample_weight``, or all 1.
    marked_rows_ : ndarray of shape (n_samples,)
        True for the marked rows. Look at some of them to learn what the shortcut is.
    source_environments_ : ndarray
        The environments whose model marked the rows. Empty if the environments do not differ.
    method_ : {"upweight", "subsample"} or None
        Whether the unmarked rows got a lower weight, or most of them got weight 0. The second
        suits a model that fits every training row whatever its weight, such as a forest.
    classes_, environments_ : ndarray
        The sorted labels and environments.
    n_features_in_ : int
        The number of columns of ``X``, if the model knows it.
    feature_names_in_ : ndarray
        Their names, if ``X`` had any.

    See Also
    --------
    CLOvEClassifier : Trains a network to be calibrated in every environment.

    Notes
    -----
    The search fits ``estimator`` 4 times if the environments do not differ, and otherwise up to 21
    times. At most 10,000 environments are accepted. Rows are split at random, so rows that belong
    together, such as those of one patient, make the evidence look stronger than it is, and a
    weight of 2 is the same as a repeated row only in the final fit.

    Examples
    --------
    The second feature is right in 90% and 80% of the rows of two environments, and in 10% of the
    test rows. The first is right in 75% everywhere.

    >>> from sklearn.linear_model import LogisticRegression
    >>> from skunderspec import ReweightedClassifier
    >>> from skunderspec.datasets import make_two_bit
    >>> data = make_two_bit(2000, random_state=0)
    >>> plain = LogisticRegression().fit(data.X, data.y)
    >>> model = ReweightedClassifier(random_state=0).fit(data.X, data.y, groups=data.groups)
    >>> model.shortcut_found_
    True
    >>> for fitted in plain, model:
    ...     print(f"{fitted.score(data.X_test, data.y_test):.2f}")
    0.09
    0.74
    """

    __metadata_request__fit: ClassVar = {"groups": True}
    _rules: ClassVar[dict[str, Rule]] = {
        "estimator": NONE
        | Rule(
            "a classifier whose fit takes sample_weight, or a Pipeline that ends in one (not "
            "frozen, and with no resampling step or precomputed kernel)",
            _can_be_reweighted,
        ),
        "n_jobs": N_JOBS,
        "random_state": RANDOM_STATE,
    }

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.estimator = estimator
        self.n_jobs = n_jobs
        self.random_state = random_state

    @fit_method
    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Look for a shortcut, and fit the final model.

        Parameters
        ----------
        X : object with n_samples rows
            Whatever ``estimator`` takes, such as texts or a table with missing values.
        y : array-like of shape (n_samples,)
            The class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts. Rows of weight 0 are left out. For the default model,
            weights that average less than 1 are scaled up to 1.
        groups : array-like of shape (n_samples,) or (n_samples, n_columns), default=None
            The environment of each row. Without it the result is the plain model, with a
            ``MissingGroupsWarning``.

        Returns
        -------
        self : object
            The fitted classifier.
        """
        X = self._check_rows(X, reset=True)
        labels = check_labels(y, count_rows(X))
        all_weights = check_sample_weight(sample_weight, len(labels))
        if self.estimator is None:
            names = getattr(self, "feature_names_in_", None)
            all_weights = without_wild_rows(X, all_weights, names)
            # The prior is meant for rows that count about 1, and would swamp weights that sum to 1.
            all_weights = all_weights / min(all_weights[all_weights > 0].mean(), 1)
        self.classes_, codes = find_classes(labels, all_weights)
        self.environments_, environments = check_groups(groups, all_weights)

        kept = np.flatnonzero(all_weights)
        X, labels, codes = _only(X, kept), labels[kept], codes[kept]
        environments, weights = environments[kept], all_weights[kept]
        if groups is not None:
            _warn_of_one_sided(codes, environments, self.environments_)
        given = None if sample_weight is None else weights
        rng = check_random_state(self.random_state)

        with naming_text_columns(X):
            self.estimator_, features = self._prepare(X, labels, given, rng)
            final = last_step(self.estimator_)
            refitter = Refitter(final, features, codes, self.classes_, self.n_jobs)
            finding = find_shortcut(refitter, environments, weights, rng)
            _fit_weighted(final, features, labels, finding.weights if finding.method else given)

        self.method_, self.shortcut_found_ = finding.method, finding.method is not None
        self.source_environments_ = self.environments_[finding.source]
        self.row_weights_ = np.zeros(len(all_weights))
        self.marked_rows_ = np.zeros(len(all_weights), dtype=bool)
        self.row_weights_[kept], self.marked_rows_[kept] = finding.weights, finding.marked
        self._evidence = {name: list(map(float, check)) for name, check in finding.checks.items()}
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        return self

    @property
    def evidence_(self) -> pd.DataFrame:
        """The checks that decided ``shortcut_found_``."""
        check_is_fitted(self)
        table = pd.DataFrame.from_dict(self._evidence, orient="index", columns=Check._fields)
        return table.astype({"passed": bool})

    def predict(self, X: Any) -> np.ndarray:
        """The final model's class for each row, of shape (n_samples,)."""
        return self._ask("predict", X)

    @_estimator_has("predict_proba")
    def predict_proba(self, X: Any) -> np.ndarray:
        """The final model's probabilities, of shape (n_samples, n_classes).

        If a shortcut was found, they are meant for rows among which it fails half of the time.
        """
        return self._ask("predict_proba", X)

    @_estimator_has("decision_function")
    def decision_function(self, X: Any) -> np.ndarray:
        """The final model's scores, of shape (n_samples,) or (n_samples, n_classes)."""
        return self._ask("decision_function", X)

    def _ask(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = self._check_rows(X, reset=False)
        with naming_text_columns(X):
            return getattr(self.estimator_, method)(X)

    def _check_rows(self, X: Any, *, reset: bool) -> Any:
        """A user's model checks its own input."""
        if self.estimator is not None:
            return X if hasattr(X, "__len__") else np.asarray(X)
        X = check_number_columns(X)
        X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=np.float64)
        is_centred = not reset and self.estimator_[0].with_mean
        return X.toarray() if is_centred and sparse.issparse(X) else X

    def _prepare(
        self, X: Any, labels: np.ndarray, weights: np.ndarray | None, rng: np.random.RandomState
    ) -> tuple[Any, Any]:
        """The final model, fitted but for its last step, and the features that this step gets."""
        if self.estimator is None:
            scaler = StandardScaler(with_mean=not sparse.issparse(X)).fit(X, sample_weight=weights)
            linear = LogisticRegression(C=_PRIOR_VARIANCE / X.shape[1], max_iter=1000)
            return make_pipeline(scaler, linear), scaler.transform(X)
        model = clone(self.estimator)
        if self.random_state is not None:
            for name, value in model.get_params().items():
                if name.split("__")[-1] == "random_state" and value is None:
                    model.set_params(**{name: rng.randint(2**31 - 1)})
        return model, fit_first_steps(model, X, labels, weights)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        if hasattr(self.estimator, "__sklearn_tags__"):
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags


def _only(X: Any, rows: np.ndarray) -> Any:
    return X if len(rows) == count_rows(X) else take_rows(X, rows)


def _fit_weighted(model: Any, X: Any, labels: np.ndarray, weights: np.ndarray | None) -> None:
    if weights is None:  # some forests draw other rows for weights of 1 than for none
        model.fit(X, labels)
    else:
        rows = np.flatnonzero(weights)
        model.fit(_only(X, rows), labels[rows], sample_weight=weights[rows])


def _warn_of_one_sided(y: np.ndarray, environments: np.ndarray, names: np.ndarray) -> None:
    one_sided = pd.Series(y).groupby(environments).nunique().to_numpy() < 2
    if len(names) == 1:
        warn(
            f"groups holds only one environment, {quote(names)}, so no shortcut can be found and "
            "the result is the plain model. Pass rows from at least two environments.",
            EnvironmentWarning,
        )
    elif one_sided.any():
        warn(
            f"Environment {quote(names[one_sided])} has only one class, so it cannot show by "
            "itself which features predict the label there. Merge it with another.",
            EnvironmentWarning,
        )
