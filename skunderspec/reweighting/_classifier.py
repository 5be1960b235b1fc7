"""The estimator: it runs the search for shortcuts, and fits the final model without them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.utils import Tags, check_random_state, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from skunderspec._columns import check_number_columns, naming_text_columns
from skunderspec._parameters import AUTO, N_JOBS, NONE, RANDOM_STATE, Rule, fit_method, integer
from skunderspec._rows import count_rows
from skunderspec._saving import Saved
from skunderspec._searches import UsesGroups, refuse_lost_groups
from skunderspec._validation import (
    Environments,
    check_groups,
    check_labels,
    check_sample_weight,
    find_classes,
    warn_of_weak_environments,
)
from skunderspec.reweighting._default import Inputs, as_counts, is_raw_table, prepare_default
from skunderspec.reweighting._migrations import migrate
from skunderspec.shortcuts._features import as_rows, select_rows
from skunderspec.shortcuts._find import MAX_CUES, MOST_CUES, VERBOSE, search_rows
from skunderspec.shortcuts._removal import Remove, plan_removal
from skunderspec.shortcuts._report import CLASS_WEIGHT
from skunderspec.shortcuts._trials import (
    fit_first_steps,
    is_trainable_classifier,
    last_step,
    seeded_clone,
    takes_weights,
)


def _estimator_has(method: str) -> Any:
    def check(self: "ReweightedClassifier") -> bool:
        model = getattr(self, "estimator_", self.estimator)
        return model is None or hasattr(model, method)

    return available_if(check)


class ReweightedClassifier(UsesGroups, Saved, ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    r"""Refit any classifier so that it does not lean on shortcuts.

    .. math:: w_i \propto \frac{P(c_i)}{P(c_i \mid y_i)}

    With these row weights a cue :math:`c` tells nothing about the label :math:`y`, and each class
    keeps its share. :func:`~skunderspec.shortcuts.find_shortcuts` finds the cues. By default only
    those are removed that ``groups`` or ``X_unlabeled`` show to be unstable, and with none the
    result is the plain ``estimator``. See :doc:`/reweighting`.

    Parameters
    ----------
    estimator : classifier or None, default=None
        Any classifier whose ``fit`` takes ``sample_weight``, or a Pipeline that ends in one, of
        which only the last step is reweighted. None is a logistic regression on standardised
        features, with ``C = 5 / n_features``. It bounds wild values, and also takes texts and
        frames with strings or gaps.
    remove : "auto", int or list of str, default="auto"
        "auto" removes the cues that are judged to be shortcuts, and any ``attributes``. An integer
        removes that many of the most harmful cues, whatever their verdict, so 0 gives the plain
        model. A list names columns, attributes, or other cues of ``shortcuts_.table``.
    class_weight : "balanced", dict or None, default=None
        As in scikit-learn. None keeps the prevalence, and "balanced" suits the worst group.
    n_jobs : int or None, default=None
        How many of the 4 folds are fitted at once. None is 1, and -1 uses every core.
    random_state : int, RandomState or None, default=None
        Seed of the search, and of an ``estimator`` that has no seed of its own.
    verbose : bool, default=False
        Whether to show the search's progress.

    Attributes
    ----------
    estimator_ : classifier
        The final model.
    shortcuts_ : :class:`~skunderspec.shortcuts.ShortcutReport`
        What the search found. Print it. None in a file that 0.2.0 saved.
    removed_ : list of str
        The names of the cues that were removed. None in a file that 0.2.0 saved.
    shortcut_found_ : bool
        Whether any cue was judged to be a shortcut.
    evidence_ : DataFrame
        For the first cue of ``shortcuts_``, the ``value`` of each check, its ``limit``, and
        whether it ``passed``. What was not measured is NaN. ``shortcuts_.checks(0)`` has the same
        checks in words. The main ones are:

        - ``p_value``: of the hypothesis that its odds ratio with the label is the same everywhere.
        - ``n_marked``: the number of rows, or clusters, in which it fails.
        - ``plain_accuracy``: the plain model's held-out accuracy in those rows.
        - ``gain``: how much the refit raises the accuracy where the cue tells nothing.
        - ``loss``: how much it lowers the accuracy where the cue holds.

        If ``X_unlabeled`` is what shows the shortcut, its checks replace those of the environments.
    row_weights_ : ndarray of shape (n_samples,)
        The weights of the final fit. If nothing was removed, they are ``sample_weight`` or all 1,
        times ``class_weight``.
    marked_rows_ : ndarray of shape (n_samples,)
        True for the rows in which a removed cue fails.
    source_environments_ : ndarray
        The environments in which the first removed cue is stronger than in all together. Empty if
        they do not differ.
    method_ : {"upweight", "subsample"} or None
        Whether the rows in which the cues hold got a lower weight, or most of them got weight 0.
        The second suits a model that fits every training row whatever its weight, such as a forest.
    classes_, environments_ : ndarray
        The sorted labels and environments.
    n_features_in_ : int
        The number of columns of ``X``, if the model knows it.
    feature_names_in_ : ndarray
        Their names, if ``X`` had any.

    See Also
    --------
    skunderspec.shortcuts.find_shortcuts : The search alone, and its limits.
    CLOvEClassifier : Trains a network to be calibrated in every environment.

    Notes
    -----
    The search fits ``estimator`` up to 28 times, on at most 7,500 rows, and 4 more times for each
    attribute. Each fold refits the whole Pipeline.

    References
    ----------
    Kamiran and Calders, "Data Preprocessing Techniques for Classification without Discrimination".

    Idrissi, Arjovsky, Pezeshki and Lopez-Paz, "Simple Data Balancing Achieves Competitive
    Worst-Group-Accuracy".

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
    >>> model.removed_
    ['x1']
    >>> for fitted in plain, model:
    ...     print(f"{fitted.score(data.X_test, data.y_test):.2f}")
    0.09
    0.74
    """

    __metadata_request__fit: ClassVar = dict.fromkeys(
        ["groups", "X_unlabeled", "attributes", "clusters"], True
    )
    _rules: ClassVar[dict[str, Rule]] = {
        "estimator": NONE
        | Rule(
            "a classifier whose fit takes sample_weight, or a Pipeline that ends in one (not "
            "frozen, and with no resampling step or precomputed kernel)",
            lambda model: is_trainable_classifier(model) and takes_weights(model),
        ),
        "remove": AUTO
        | integer(0, MOST_CUES)
        | Rule(
            "a list of names",
            lambda names: (
                isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)
            ),
        ),
        "class_weight": CLASS_WEIGHT,
        "n_jobs": N_JOBS,
        "random_state": RANDOM_STATE,
        "verbose": VERBOSE,
    }
    _migrate = staticmethod(migrate)

    def __init__(
        self,
        estimator: Any = None,
        *,
        remove: Remove = "auto",
        class_weight: str | Mapping | None = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.remove = remove
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @fit_method
    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        X_unlabeled: Any = None,
        attributes: Any = None,
        clusters: ArrayLike | None = None,
    ) -> Self:
        """Look for shortcuts, and fit the final model without them.

        Parameters
        ----------
        X : object with n_samples rows
            Whatever ``estimator`` takes, such as texts or a table with missing values.
        y : array-like of shape (n_samples,)
            The class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts. Rows of weight 0 are left out. The scale changes neither the
            search nor the default model.
        groups : array-like of shape (n_samples,) or (n_samples, n_columns), default=None
            The environment of each row. With ``remove="auto"`` and none of ``groups``,
            ``X_unlabeled`` and ``attributes``, the result is the plain model, with a
            ``MissingGroupsWarning``.
        X_unlabeled : like X, or a tuple of one such, default=None
            Rows from where the model will be used.
        attributes : array-like, data frame or dict of columns, default=None
            What the model should not lean on, such as sex, with None or NaN where it is unknown.
        clusters : array-like of shape (n_samples,), default=None
            Labels of rows that belong together, such as a patient's.

        Returns
        -------
        self : object
            The fitted classifier.
        """
        is_raw = self.estimator is None and is_raw_table(X)
        rows = self._check_rows(X, reset=True, is_raw=is_raw)
        labels = check_labels(y, count_rows(rows))
        weights = check_sample_weight(sample_weight, len(labels))
        weights = as_counts(weights) if self.estimator is None else weights
        self.classes_, codes = find_classes(labels, weights)
        needs_groups = self.remove == "auto" and X_unlabeled is None and attributes is None
        sites = _check_sites(groups, codes, weights, needs_groups)
        self.environments_, rng = sites.names, check_random_state(self.random_state)

        self.shortcuts_ = search_rows(
            X if hasattr(X, "columns") else rows,
            labels,
            weights,
            sites,
            rng=rng,
            estimator=self.estimator,
            X_unlabeled=X_unlabeled,
            attributes=attributes,
            clusters=clusters,
            required=self.remove if isinstance(self.remove, list | tuple) else (),
            max_cues=max(MAX_CUES, self.remove if integer(0).accepts(self.remove) else 0),  # type: ignore
            n_jobs=self.n_jobs,
            verbose=self.verbose,
        )
        removal = plan_removal(self.shortcuts_, self.remove, self.class_weight, rng)
        self.removed_, self.method_ = removal.names, removal.method
        self.row_weights_, self.marked_rows_ = removal.weights, removal.failing
        self.shortcut_found_, self._evidence = removal.has_shortcut, removal.checks
        self.source_environments_ = sites.names[removal.strong_sites]

        kept = np.flatnonzero(weights)
        given = None if sample_weight is None else weights[kept]
        rows, labels = select_rows(rows, kept), labels[kept]
        with naming_text_columns(rows):
            if self.estimator is None:
                self._inputs: Inputs | None = Inputs(rows, codes[kept], is_raw=is_raw)
                self.estimator_, features = prepare_default(self._inputs.transform(rows), given)
            else:
                is_seeded = self.random_state is not None
                model = seeded_clone(self.estimator, rng) if is_seeded else clone(self.estimator)
                self.estimator_, self._inputs = model, None
                features = fit_first_steps(model, rows, labels, given)
            # Some forests draw other rows for weights of 1 than for none.
            is_plain = given is None and not self.removed_ and self.class_weight is None
            final = None if is_plain else self.row_weights_[kept]
            _fit_weighted(last_step(self.estimator_), features, labels, final)
        for name in ("n_features_in_", "feature_names_in_") if self.estimator is not None else ():
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        return self

    @property
    def evidence_(self) -> pd.DataFrame:
        """The checks that decided ``shortcut_found_``."""
        check_is_fitted(self)
        columns = ["value", "limit", "passed"]
        table = pd.DataFrame.from_dict(self._evidence, orient="index", columns=columns)
        return table.astype({"passed": bool})

    def predict(self, X: Any) -> np.ndarray:
        """The final model's class for each row, of shape (n_samples,)."""
        return self._ask("predict", X)

    @_estimator_has("predict_proba")
    def predict_proba(self, X: Any) -> np.ndarray:
        """The final model's probabilities, of shape (n_samples, n_classes).

        If cues were removed, they are meant for rows in which those tell nothing about the label.
        """
        return self._ask("predict_proba", X)

    @_estimator_has("decision_function")
    def decision_function(self, X: Any) -> np.ndarray:
        """The final model's scores, of shape (n_samples,) or (n_samples, n_classes)."""
        return self._ask("decision_function", X)

    def _ask(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        is_raw = self._inputs is not None and self._inputs.vectorizer is not None
        X = self._check_rows(X, reset=False, is_raw=is_raw)
        if self.estimator is None:
            X = X if self._inputs is None else self._inputs.transform(X)
            X = X.toarray() if self.estimator_[0].with_mean and sparse.issparse(X) else X
        with naming_text_columns(X):
            return getattr(self.estimator_, method)(X)

    def _check_rows(self, X: Any, *, reset: bool, is_raw: bool) -> Any:
        """A user's model checks its own input."""
        if self.estimator is not None:
            return as_rows(X)
        if is_raw:
            return validate_data(self, X, reset=reset, skip_check_array=True)
        X = check_number_columns(as_rows(X))
        dtypes = [np.float64, np.float32]
        return validate_data(self, X, reset=reset, accept_sparse="csr", dtype=dtypes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        if hasattr(self.estimator, "__sklearn_tags__"):
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags


def _check_sites(
    groups: ArrayLike | None, y: np.ndarray, weights: np.ndarray, are_needed: bool
) -> Environments:
    if groups is None and not are_needed:
        refuse_lost_groups()
        return Environments(np.array([0]), np.zeros(len(y), dtype=np.intp))
    sites = check_groups(groups, weights)
    if groups is not None:
        used = weights > 0
        warn_of_weak_environments(sites.names, sites.codes[used], y[used], min_rows=0)
    return sites


def _fit_weighted(model: Any, X: Any, labels: np.ndarray, weights: np.ndarray | None) -> None:
    if weights is None:
        model.fit(X, labels)
    else:
        rows = np.flatnonzero(weights)
        model.fit(select_rows(X, rows), labels[rows], sample_weight=weights[rows])
