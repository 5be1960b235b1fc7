"""Rules that pick a search's candidate, for its ``refit`` parameter."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.model_selection import GridSearchCV

from skunderspec._parameters import Rule, check_parameter, number
from skunderspec._searches import enclosing_searches
from skunderspec._validation import quote
from skunderspec._warn import warn

_SCORER_NAME = Rule("the name of a scorer", lambda value: isinstance(value, str))
# Any score can stand in for accuracy, and a negated loss has no lower bound.
_THRESHOLD = Rule("a number of at most 1", number(-np.inf, 1).accepts)


@dataclass(frozen=True)
class WorstEnvironmentRefit:
    """Pick the candidate whose worst fold is best.

    Under ``LeaveOneGroupOut`` each fold is one environment, and a search left to itself ranks
    their mean. Ties go to the better mean. A candidate that failed in some fold is passed over,
    and so is a fold that no candidate could be scored on.

    Parameters
    ----------
    metric : str, default="score"
        The key of the scorer in the search's ``scoring``, if that has several.

    Examples
    --------
    >>> from skunderspec.model_selection import WorstEnvironmentRefit
    >>> results = {"split0_test_score": [0.99, 0.75], "split1_test_score": [0.60, 0.70]}
    >>> WorstEnvironmentRefit()(results)  # as GridSearchCV(..., refit=WorstEnvironmentRefit())
    1
    """

    metric: str = "score"

    def __post_init__(self) -> None:
        check_parameter("metric", self.metric, _SCORER_NAME)

    def __call__(self, cv_results: Mapping[str, Any]) -> int:
        """Return the position of the chosen candidate in ``cv_results``."""
        scores = fold_scores(cv_results, self.metric)
        return _first_by(-scores.min(axis=0), -scores.mean(axis=0))


@dataclass(frozen=True)
class CalibrationRefit:
    """Pick the best calibrated candidate among those that are accurate enough (Wald et al.).

    Calibration across environments favours models that ignore spurious features, but also the
    constant predictor, which the threshold keeps out. If no candidate reaches it, the most
    accurate one is picked, with a warning. Both scores are means over the folds.

    With a rare class a constant reaches the threshold too. The search is then run once more, to
    keep out the candidates that gain less over a constant's Brier score than a tenth of what the
    best one gains. A threshold on the AUC, ``accuracy="auc"``, saves that time.

    Parameters
    ----------
    min_accuracy : float
        The threshold. Set it below what you think is possible without shortcuts.
    accuracy : str, default="accuracy"
        The key in the search's ``scoring`` of the score to hold above the threshold.
    calibration : str, default="ece"
        The key of the calibration error, usually from
        :func:`~skunderspec.metrics.make_environment_scorer`.

    Examples
    --------
    >>> from skunderspec.model_selection import CalibrationRefit
    >>> results = {
    ...     "split0_test_accuracy": [0.85, 0.74, 0.50],
    ...     "split0_test_ece": [-0.09, -0.02, -0.01],
    ... }
    >>> CalibrationRefit(min_accuracy=0.7)(results)
    1
    """

    min_accuracy: float
    _: KW_ONLY
    accuracy: str = "accuracy"
    calibration: str = "ece"

    def __post_init__(self) -> None:
        check_parameter("accuracy", self.accuracy, _SCORER_NAME)
        check_parameter("calibration", self.calibration, _SCORER_NAME)
        check_parameter("min_accuracy", self.min_accuracy, _THRESHOLD)

    def __call__(self, cv_results: Mapping[str, Any]) -> int:
        """Return the position of the chosen candidate in ``cv_results``."""
        accuracies, errors = accuracies_and_errors(cv_results, self.accuracy, self.calibration)
        errors = np.where(self._may_be_constant(cv_results), np.nan, errors)
        eligible = (accuracies >= self.min_accuracy - 1e-12) & ~np.isnan(errors)
        if eligible.any():
            return _first_by(np.where(eligible, errors, np.nan), -accuracies)
        best = _first_by(np.where(np.isnan(errors), np.nan, -accuracies), errors)
        warn(
            f"No candidate reaches min_accuracy={self.min_accuracy:g}, so the most accurate one "
            f"({accuracies[best]:.3g}) is chosen, whatever its calibration. Lower the threshold.",
        )
        return best

    def _may_be_constant(self, cv_results: Mapping[str, Any]) -> np.ndarray | bool:
        """A search's results do not show the classes' shares, so this asks the search itself."""
        call = next(enclosing_searches(), {})
        search: Any = call.get("self")
        if getattr(search, "refit", None) is not self or not is_classifier(search):
            return False
        scoring = search.scoring if isinstance(search.scoring, dict) else {}
        shares = pd.Series(np.ravel(call["y"])).value_counts(normalize=True)
        is_accuracy = "accuracy" in (self.accuracy, scoring.get(self.accuracy))
        if not is_accuracy or shares.max() < self.min_accuracy - 0.01:
            return False
        again = GridSearchCV(
            search.estimator,
            [{name: [value] for name, value in each.items()} for each in cv_results["params"]],
            scoring=scoring | {"gain": _gain_over_a_constant},
            cv=search.cv,
            n_jobs=search.n_jobs,
            refit=False,
        ).fit(call["X"], call["y"], **call["params"])
        gains = fold_scores(again.cv_results_, "gain").mean(axis=0)
        return gains < min(np.nanmax(gains), np.nanmax(gains) / 10)


def _gain_over_a_constant(estimator: Any, X: Any, y: Any) -> float:
    """In the Brier score."""
    truth = np.reshape(y, (-1, 1)) == estimator.classes_
    errors = np.square(truth - estimator.predict_proba(X)).mean(axis=0)
    return float((truth.var(axis=0) - errors).sum())


def accuracies_and_errors(
    cv_results: Mapping[str, Any], accuracy: str, calibration: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate's mean accuracy, and its mean calibration error as a positive number."""
    errors = np.abs(fold_scores(cv_results, calibration).mean(axis=0))
    return fold_scores(cv_results, accuracy).mean(axis=0), errors


def fold_scores(cv_results: Mapping[str, Any], name: str) -> np.ndarray:
    """The scores (n_folds, n_candidates), without the folds where every candidate has NaN."""
    prefix = "split0_test_"
    available = [key.removeprefix(prefix) for key in cv_results if key.startswith(prefix)]
    if name not in available:
        raise ValueError(
            f"The search has no scorer called {name!r}, only {quote(available, 20)}. Name one of "
            f"those, or pass scoring={{{name!r}: ..., ...}} to the search."
        )
    keys = takewhile(lambda key: key in cv_results, (f"split{i}_test_{name}" for i in count()))
    scores = np.array([cv_results[key] for key in keys], dtype=float)
    scored = ~np.isnan(scores).all(axis=1)
    return scores[scored] if scored.any() else scores


def _first_by(key: np.ndarray, tie_breaker: np.ndarray) -> int:
    if np.isnan(key).all():
        raise ValueError(
            "Every candidate has a NaN score in some fold, so none can be chosen. Pass "
            "error_score='raise' to the search to see why."
        )
    return int(np.lexsort((tie_breaker, key))[0])  # NaN sorts last
