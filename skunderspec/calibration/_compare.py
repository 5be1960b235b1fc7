"""Which recalibration, if any, would hold in an environment that it has not seen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.base import clone
from sklearn.model_selection import GroupKFold
from sklearn.utils.parallel import Parallel, delayed

from skunderspec._parameters import check_parameter, number
from skunderspec._saving import Saved
from skunderspec._tensors import from_tensor
from skunderspec._validation import encode_groups, quote
from skunderspec.calibration._base import BaseCalibrator, warn_of_thin_rows
from skunderspec.calibration._custom import CustomCalibrator, is_method
from skunderspec.calibration._identity import IdentityCalibrator
from skunderspec.calibration._isotonic import RobustIsotonicCalibrator
from skunderspec.calibration._logistic import RobustLogisticCalibrator
from skunderspec.calibration._scores import (
    CalibrationRows,
    scores_to_probabilities,
    to_distribution,
)
from skunderspec.calibration._sources import keep_source, score_rows
from skunderspec.metrics import expected_calibration_error

_MAX_FOLDS = 50
_MODEL_FOLDS = 5
# A gain must clear the first, or calibrated models get changed. The second is low because real
# sites differ so much that a whole standard error of a few of them turns down large gains.
_LUCK_MARGIN, _SITE_MARGIN = 1.4, 0.5
_ROUNDING = 1e-9
_ALIKE = 1e-3  # the relative difference below which two worst scores count as one
_ROBUST = ("balanced", "regret", "brier")
# From the simplest to the most flexible.
_CANDIDATES: dict[str, BaseCalibrator] = {
    "none": IdentityCalibrator(),
    **{
        f"temperature_{objective}": RobustLogisticCalibrator(
            method="temperature", objective=objective
        )
        for objective in _ROBUST
    },
    **{
        f"sigmoid_{objective}": RobustLogisticCalibrator(objective=objective)
        for objective in ("pooled", *_ROBUST)
    },
    "isotonic_pooled": RobustIsotonicCalibrator(objective="pooled", smoothing=0),
    **{
        f"isotonic_{objective}": RobustIsotonicCalibrator(objective=objective)
        for objective in _ROBUST
    },
}


class _Scores(NamedTuple):
    """Held-out scores. The last axis of each runs over the candidates, "none" first."""

    brier: np.ndarray
    ece: np.ndarray
    accuracy: np.ndarray
    luck: np.ndarray  # the variance of the change in Brier score, if the model were calibrated

    @property
    def changes(self) -> np.ndarray:
        return self.brier - self.brier[:, :1]

    @property
    def change_noise(self) -> np.ndarray:
        return np.sqrt(self.luck.sum(axis=0)) / len(self.luck)


@dataclass(frozen=True, eq=False, repr=False)
class CalibratorComparison(Saved):
    """What :func:`compare_calibrators` returns. It prints as the table and the choice.

    Attributes
    ----------
    table : DataFrame
        One row per candidate, the simplest first. ``brier``, ``ece`` and ``accuracy`` are means
        over the held-out environments, ``brier_se`` is the standard error and ``worst_brier``
        the maximum. ``change`` is the Brier score minus that of "none", paired by environment,
        with the standard error ``change_se`` and a 95% interval from ``change_low`` to
        ``change_high``. ``change_noise`` is the standard deviation that the luck of the labels
        would give it if the model were already calibrated.
    best_name : str
        The chosen row; "none" means that the model is best left alone.
    best_estimator : calibrator
        That candidate, fitted on all rows.
    environment_scores : DataFrame
        The held-out Brier score of each environment (rows) under each candidate (columns).
    """

    best_name: str
    best_estimator: BaseCalibrator
    # Arrays, not frames, so that a saved comparison outlives the version of pandas.
    _names: list[str]
    _scores: np.ndarray  # the fields of _Scores x n_environments x n_candidates

    @property
    def environment_scores(self) -> pd.DataFrame:
        environments = pd.Index(self.best_estimator.environments_, name="environment")
        return pd.DataFrame(self._scores[0], environments, pd.Index(self._names, name="candidate"))

    @property
    def table(self) -> pd.DataFrame:
        brier = self.environment_scores
        scores = _Scores(*self._scores)
        change, change_se = scores.changes.mean(axis=0), _standard_error(scores.changes)
        margin = stats.t.ppf(0.975, len(brier) - 1) * change_se
        return pd.DataFrame(
            {
                "brier": brier.mean(),
                "brier_se": brier.sem(),
                "worst_brier": brier.max(),
                "change": change,
                "change_se": change_se,
                "change_low": change - margin,
                "change_high": change + margin,
                "change_noise": scores.change_noise,
                "ece": scores.ece.mean(axis=0),
                "accuracy": scores.accuracy.mean(axis=0),
            }
        )

    def __repr__(self) -> str:
        choice = "leave the model alone" if self.best_name == "none" else self.best_name
        return f"{self.table.to_string(float_format='{:.4f}'.format)}\nBest choice: {choice}"


def compare_calibrators(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    groups: ArrayLike,
    sample_weight: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    candidates: Sequence[Any] | Mapping[str, Any] | None = None,
    evidence: float = 1.0,
    min_gain: float = 0.0,
    cv: Any = None,
    params: Mapping[str, Any] | None = None,
    n_jobs: int | None = None,
) -> CalibratorComparison:
    """Score each recalibration on environments that it was not fitted on, and choose one.

    Each environment is left out in turn (past 50 of them, in 50 folds). A candidate qualifies if
    its gain in mean Brier score exceeds both 1.4 times its noise and half its standard error, so
    weak evidence leaves the model alone. Of those within one standard error of the best, the
    choice is the simplest kind of map, with the objective that has the lowest ``worst_brier``.

    Parameters
    ----------
    estimator : classifier, "precomputed" or None
        The source of the scores, as for :class:`RobustIsotonicCalibrator`.
    X : object with n_samples rows
        Whatever the model takes, or the precomputed scores. A frozen model must not have been
        trained on these rows.
    y : array-like of shape (n_samples,)
        The class labels.
    groups : array-like of shape (n_samples,)
        The environment of each row. At least two are needed.
    sample_weight : array-like of shape (n_samples,), default=None
        How much each row matters within its environment. Their scale changes nothing.
    clusters : array-like of shape (n_samples,), default=None
        The patient or slide of each row. Each counts once as evidence, and no model scores one
        that it was trained on. Near copies of a row are treated so without being named.
    candidates : list or dict, default=None
        The rows of the table to compute, beside "none". By default all: "temperature", "sigmoid"
        and "isotonic", each followed by "_balanced", "_regret" or "_brier", and the baselines
        "sigmoid_pooled" and "isotonic_pooled", which ignore the environments. Your own
        come after those, so list them from the simplest. Each is a calibrator of this package,
        whose ``estimator`` is ignored, or any ``method`` of a :class:`CustomCalibrator`. Give it
        as it is, as a pair (name, candidate), or in a dict by name.
    evidence : float, default=1.0
        Multiplies those three margins. More favours the simpler candidates, and 0 chooses the
        lowest mean.
    min_gain : float, default=0.0
        The smallest fall in the mean Brier score that is worth a change. With many rows, a gain
        can be certain and still too small to matter.
    cv : int, splitter or list of splits, default=None
        How to cross-fit an unfitted classifier, which happens once. None means up to 5 folds of
        whole environments, so that no model scores one that it was trained on.
    params : dict, default=None
        Arguments for the ``fit`` of an unfitted classifier, or any routed metadata.
    n_jobs : int, default=None
        How many folds to fit at once.

    Returns
    -------
    comparison : CalibratorComparison
        The ``table``, the ``best_name`` and the fitted ``best_estimator``.

    Examples
    --------
    >>> import numpy as np
    >>> from skunderspec.calibration import compare_calibrators
    >>> rng = np.random.default_rng(0)
    >>> logits, sites = rng.normal(size=3000), rng.integers(4, size=3000)
    >>> y = rng.logistic(size=3000) < logits
    >>> compare_calibrators("precomputed", logits, y, groups=sites).best_name
    'none'
    >>> compare_calibrators("precomputed", 3 * logits, y, groups=sites).best_name
    'temperature_balanced'
    """
    named = _name_candidates(list(_CANDIDATES) if candidates is None else candidates)
    check_parameter("evidence", evidence, number(0))
    check_parameter("min_gain", min_gain, number(0))
    environments = (
        [] if groups is None else encode_groups(groups, np.asarray(from_tensor(y)).size).names
    )
    _require_two(environments)
    if cv is None:
        cv = GroupKFold(min(len(environments), _MODEL_FOLDS))
    source = {"estimator": estimator, "cv": cv, "n_jobs": n_jobs}
    for name, value in source.items():
        check_parameter(name, value, BaseCalibrator._rules[name])

    scorer = IdentityCalibrator(**source)
    model, rows = score_rows(scorer, X, y, sample_weight, groups, dict(params or {}), clusters)
    _require_two(rows.environments)
    warn_of_thin_rows(rows, model, has_groups=True)
    names, scores = list(named), _held_out_scores(list(named.values()), rows, n_jobs)
    best_name = names[_choose(names, _Scores(*scores), evidence, min_gain)]
    best = clone(named[best_name]).set_params(**source)._fit_rows(rows)
    keep_source(best, model, X, rows)
    return CalibratorComparison(best_name, best, names, scores)


def _name_candidates(candidates: Any) -> dict[str, BaseCalibrator]:
    """ "none", the built-in candidates that were asked for, and then the user's own."""
    entries = list(candidates.items()) if isinstance(candidates, Mapping) else candidates
    if not isinstance(entries, list | tuple):
        _refuse_candidate(candidates)
    asked = {"none", *(entry for entry in entries if isinstance(entry, str))}
    named = {name: calibrator for name, calibrator in _CANDIDATES.items() if name in asked}
    for entry in entries:
        if isinstance(entry, str) and entry in named:
            continue
        is_pair = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str)
        name, candidate = entry if is_pair else (" ".join(repr(entry).split()), entry)
        if name in named:
            raise ValueError(f"Two candidates are named {name!r}. Pass pairs (name, candidate).")
        named[name] = _as_calibrator(candidate)
    return named


def _as_calibrator(candidate: Any) -> BaseCalibrator:
    if isinstance(candidate, str) and candidate in _CANDIDATES:
        return _CANDIDATES[candidate]
    if not is_method(candidate):
        _refuse_candidate(candidate)
    if not isinstance(candidate, BaseCalibrator):
        return CustomCalibrator(method=candidate)
    calibrator = clone(candidate).set_params(estimator="precomputed")
    for name, rule in calibrator._rules.items():
        owner = f"The {name} parameter of {type(calibrator).__name__}"
        check_parameter(owner, getattr(calibrator, name), rule)
    # The folds call neither method, so a subclass that changes one must be run as a whole.
    if any(
        getattr(type(calibrator), name) is not getattr(BaseCalibrator, name)
        for name in ("fit", "predict_proba")
    ):
        return CustomCalibrator(method=calibrator)
    return calibrator


def _refuse_candidate(value: Any) -> NoReturn:
    raise ValueError(
        "candidates must be a list or a dict of calibrators, of estimators that are fitted to "
        f"scores, or of names among {quote(_CANDIDATES, len(_CANDIDATES))}; got {value!r}."
    )


def _require_two(environments: Any) -> None:
    if len(environments) < 2:
        found = f"only the label {quote(environments)}" if len(environments) else "none"
        raise ValueError(
            f"Leaving an environment out takes at least two, but groups holds {found}. Pass the "
            "environment of each row, from two or more."
        )


def _held_out_scores(
    candidates: list[BaseCalibrator], rows: CalibrationRows, n_jobs: int | None
) -> np.ndarray:
    fold_of = np.arange(len(rows.environments)) % _MAX_FOLDS
    # The first fold computes the summaries of the rows that all others use.
    by_fold = [_score_fold(candidates, rows, fold_of == 0)]
    by_fold += Parallel(n_jobs=n_jobs)(
        delayed(_score_fold)(candidates, rows, fold_of == fold) for fold in np.unique(fold_of)[1:]
    )
    scores = np.empty((len(_Scores._fields), len(fold_of), len(candidates)))
    scores[:, np.argsort(fold_of, kind="stable")] = np.concatenate(by_fold, axis=1)
    return scores


def _score_fold(
    candidates: list[BaseCalibrator], rows: CalibrationRows, is_left_out: np.ndarray
) -> np.ndarray:
    seen = rows.fold(~is_left_out)
    calibrators = [type(each)(**each.get_params(deep=False))._fit_rows(seen) for each in candidates]
    held_out = rows.take(is_left_out[rows.codes]).each_environment()
    return np.stack([_score_site(calibrators, site) for site in held_out], axis=1)


def _score_site(calibrators: list[BaseCalibrator], site: CalibrationRows) -> _Scores:
    shares, events, labels = site.shares, site.events, np.arange(len(site.classes))
    units = pd.factorize(site.units)[0]  # the rows of a unit are lucky or unlucky together
    named = None if len(labels) == 2 else labels  # 0 and 1 are checked faster unnamed
    raw, scores = scores_to_probabilities(site.scores, site.score_type), []
    for calibrator in calibrators:
        p = to_distribution(calibrator._apply_map(site.scores))
        mapped = p[:, -events.shape[1] :]
        # A row's change in squared error depends on its label only through -2 * moved[label].
        moved = mapped - raw
        variances = 4 * ((raw * moved**2).sum(axis=1) - (raw * moved).sum(axis=1) ** 2).clip(0)
        scores.append(
            [
                shares @ ((mapped - events) ** 2).sum(axis=1),
                expected_calibration_error(site.labels, p, labels=named, sample_weight=shares),
                shares @ (p.argmax(axis=1) == site.labels),
                np.square(np.bincount(units, shares * np.sqrt(variances))).sum(),
            ]
        )
    return _Scores(*np.transpose(scores))


def _standard_error(values: np.ndarray) -> np.ndarray:
    return values.std(axis=0, ddof=1) / np.sqrt(len(values))


def _choose(names: list[str], scores: _Scores, evidence: float, min_gain: float) -> int:
    """The simplest kind of map that clearly beats "none", and that no other such clearly beats."""
    change, change_se = scores.changes.mean(axis=0), _standard_error(scores.changes)
    margin = np.maximum(_LUCK_MARGIN * scores.change_noise, _SITE_MARGIN * change_se)
    qualified = np.flatnonzero(change < -np.maximum(evidence * margin, min_gain) - _ROUNDING)
    if not len(qualified):
        return 0
    best = qualified[change[qualified].argmin()]
    excess = scores.brier[:, qualified] - scores.brier[:, [best]]
    tied = qualified[excess.mean(axis=0) <= evidence * _standard_error(excess)]
    kinds = np.array([name.split("_")[0] if name in _CANDIDATES else name for name in names])
    simplest = tied[kinds[tied] == kinds[tied[0]]]
    # A new environment tends to be harder than the known ones, so the worst of those decides.
    worst = scores.brier[:, simplest].max(axis=0)
    return int(simplest[np.argmax(worst <= (1 + _ALIKE) * worst.min())])
