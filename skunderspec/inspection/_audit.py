"""One call from a fitted model and labelled rows to the findings and tables of an audit."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone
from tqdm import tqdm

from skunderspec._parameters import BOOLEAN, NONE, check_parameter
from skunderspec._score_columns import refuse_unlikely
from skunderspec.calibration import CalibratorComparison, compare_calibrators
from skunderspec.inspection import _findings
from skunderspec.inspection._bad_sites import find_shortfalls
from skunderspec.inspection._explain import VERBOSE, EnvironmentExplanation, explain
from skunderspec.inspection._figures import reliability_curves
from skunderspec.inspection._findings import Finding
from skunderspec.inspection._parts import Parts
from skunderspec.inspection._reliance import own_reliance
from skunderspec.inspection._result import Audit
from skunderspec.inspection._study import Study, read_study
from skunderspec.inspection._wording import counted, percent, printable
from skunderspec.metrics import EnvironmentSummary, environment_forecast, environment_report
from skunderspec.metrics._decisions import THRESHOLD
from skunderspec.metrics._forecast import MIN_ENVIRONMENTS
from skunderspec.metrics._resampling import make_rng
from skunderspec.shortcuts import find_shortcuts
from skunderspec.shortcuts._trials import is_trainable_classifier
from skunderspec.thresholds import RobustThreshold, highest_confidence, robust_threshold
from skunderspec.thresholds._robust import RULES

# Fewer resamples of more rows, so that the intervals take a few seconds at most.
_RESAMPLED_ROWS, _FEWEST_RESAMPLES, _MOST_RESAMPLES = 10_000_000, 200, 500
_CORRECTIONS = ("temperature_balanced", "sigmoid_balanced", "isotonic_balanced")
_RARE = 0.1  # of the known sites
_MOST_CUES, _SEARCHED_ROWS = 3, 5000


def audit(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    *,
    groups: ArrayLike,
    X_new: Any = None,
    threshold: float | None = None,
    clusters: ArrayLike | None = None,
    metric: str = "sensitivity",
    target: float = 0.9,
    confidence: float = 0.9,
    shortcuts: bool = True,
    sample_weight: ArrayLike | None = None,
    pos_label: Any = None,
    random_state: int | np.random.RandomState | None = 0,
    verbose: bool = False,
) -> Audit:
    """Judge whether a fitted model can be used at a new site, in a page for a review board.

    The findings say at which sites the model falls short and why, what to expect at the next one,
    whether to recalibrate, which threshold to set, whether it leans on a shortcut, and whether it
    reads a column that names the site. A part that cannot be computed says why, and the rest still
    appears. Read more in :doc:`/audit`.

    Parameters
    ----------
    estimator : fitted classifier or regressor, or "precomputed"
        A model or Pipeline, frozen or not, or a :class:`~skunderspec.calibration.ModelAdapter`.
        It is never changed. With "precomputed", X holds the predictions.
    X : object with n_samples rows
        Whatever the model takes. The rows must be new to the model, and for the forecast and the
        threshold to hold at a new site, so must the sites.
    y : array-like of shape (n_samples,)
        The class labels, or the numeric target.
    groups : array-like of shape (n_samples,)
        Each row's site. The forecast takes at least three.
    X_new : object like X, default=None
        Unlabeled rows of the new site. Its columns are checked, and the forecast and the
        threshold are then for that site, unless it has a fault that the known sites do not.
    threshold : float, default=None
        The probability from which you act now. Its sensitivity and specificity are forecast.
    clusters : array-like of shape (n_samples,), default=None
        Labels such as patient ids. The rows of one cluster count as one piece of evidence.
    metric : {"sensitivity", "specificity", "ppv", "npv"}, default="sensitivity"
        What the recommended threshold must reach, for two classes.
    target : float, default=0.9
        The least value that ``metric`` may have at the new site.
    confidence : float, default=0.9
        The chance that it does. If there are too few sites for that, the finding says what they
        allow, and gives the threshold for that.
    shortcuts : bool, default=True
        Whether to search for shortcuts, which fits up to 20 copies of the model on 3,750 rows.
    sample_weight : array-like of shape (n_samples,), default=None
        The importance of each row within its site. A row remains one observation.
    pos_label : label, default=None
        The class to set against the rest. By default the second of two classes, unless that is a
        name such as "healthy" and clearly the more common, which is refused.
    random_state : int, RandomState or None, default=0
        Seeds every part, so that by default the same input gives the same page.
    verbose : bool, default=False
        Whether to show progress.

    Returns
    -------
    Audit
        Print it, end a notebook's cell with it, or call its ``to_html``.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> from skunderspec.datasets import make_two_bit
    >>> from skunderspec.inspection import audit
    >>> old, data = make_two_bit(random_state=0), make_two_bit(2000, random_state=1)
    >>> model = LogisticRegression().fit(old.X, old.y)
    >>> result = audit(model, data.X, data.y, groups=data.groups)
    >>> print(result.findings[0])
    The model falls short at 1 of the 2 sites. At site 1 it ranks cases less well (AUC 0.87,
    against 0.95 elsewhere). The same prediction means something else there (a changed relation).
    >>> print(result.findings[1])
    The model leans on a shortcut: "x1 is 1". ...
    >>> result.to_html("audit.html")  # doctest: +SKIP
    """
    goal = {"metric": metric, "target": target, "confidence": confidence}
    for name, value in goal.items():
        check_parameter(name, value, RULES[name])
    check_parameter("threshold", threshold, NONE | THRESHOLD)
    check_parameter("shortcuts", shortcuts, BOOLEAN)
    check_parameter("verbose", verbose, VERBOSE)
    rng = make_rng(random_state)
    with tqdm(
        desc="Predictions", total=8 + (X_new is not None), unit="part", disable=not verbose
    ) as progress:
        study = read_study("audit", estimator, X, y, groups, clusters, sample_weight, pos_label)
        if study.is_numeric and threshold is not None:
            raise ValueError(f"A numeric target has no threshold, but it is {threshold}. Omit it.")
        if pos_label is None and study.model.classes is not None and study.model.positive:
            refuse_unlikely(study.model.classes, study.labels)
        progress.update()
        parts = Parts(progress)
        if X_new is not None:
            study = parts.run("New site", lambda: study.with_new_site(X_new)) or study
        auditor = _Auditor(study, parts, rng)
        return auditor.audit(threshold, goal, shortcuts, verbose)


def _has_rare_fault(explanation: EnvironmentExplanation) -> bool:
    """At the new site. Its scores then mean something that the known sites do not show."""
    faults, new = (
        each.query("is_fault") for each in (explanation.reasons, explanation._reasons_at(-1))
    )
    n_sharing = faults["column"].value_counts()[new["column"].tolist()] - 1
    return bool((n_sharing < _RARE * (len(explanation.table) - 1)).any())


class _Auditor:
    """Each method computes one part, and adds its findings."""

    def __init__(self, study: Study, parts: Parts, rng: np.random.Generator) -> None:
        self.study, self.parts, self.rng = study, parts, rng
        self.findings: list[Finding] = []
        self.n_sites, self.seed = len(study.names), int(rng.integers(2**31))
        self.is_for_new_site = study.X_new is not None
        self.is_top_label = study.y_prob.ndim > 1
        is_independent = len(np.unique(study.units)) == len(study.units)
        self.rows: dict[str, Any] = {
            "groups": study.names[study.sites],
            "clusters": None if is_independent else study.units,
            "sample_weight": study.weights,
        }
        self.target: dict[str, Any] = {"task": "regression"} if study.is_numeric else {}
        if self.is_top_label:
            self.target = {"labels": np.arange(study.y_prob.shape[1])}

    def audit(
        self, threshold: float | None, goal: dict[str, Any], has_shortcuts: bool, verbose: bool
    ) -> Audit:
        study, parts = self.study, self.parts
        report = parts.run("Sites", lambda: self._report(threshold))
        shortfalls = [] if report is None else find_shortfalls(report, study)
        bad = _findings.bad_sites(shortfalls)
        # Beside one broken site, all the others would seem unusually good.
        ignored = bad if self.n_sites - len(bad) >= 2 else []
        explanation = parts.run(
            "Reasons", lambda: explain(study, "brier", None, self.rng, verbose, ignored)
        )
        if study.X_new is not None and explanation is not None:
            self.is_for_new_site = not _has_rare_fault(explanation)
        forecast = parts.run("Forecast", lambda: self._forecast(threshold))
        comparison = parts.run("Recalibration", lambda: self._recalibration(report))
        chosen = parts.run("Threshold", lambda: self._threshold(**goal))
        cues = parts.run("Shortcuts", lambda: self._shortcuts(has_shortcuts))
        reliability = parts.run("Plots", lambda: reliability_curves(study))

        if report is not None:
            self.findings += _findings.of_chance(report)
            self.findings[:0] = _findings.of_sites(
                report, shortfalls, explanation, self.is_top_label
            )
        if explanation is not None:
            self.findings += _findings.of_columns(
                explanation, self.n_sites, bad[: _findings.MOST_SITES]
            )
            if explanation.note:
                parts.not_computed["Columns"] = explanation.note
        if study.X_new is not None:
            self.findings += _findings.of_new_site(explanation, forecast, self.is_for_new_site)
        self.findings += _findings.of_missing_parts(parts.not_computed)
        return Audit(
            bad_sites=pd.Index(study.names)[bad].tolist(),
            summary=None if report is None else self._summary(report, forecast, threshold),
            explanation=explanation,
            recalibration=None if comparison is None else comparison.table,
            threshold=chosen,
            shortcuts=cues,
            not_computed=parts.not_computed,
            cautions=parts.cautions,
            _subject=self._subject(),
            _findings=_findings.in_order(self.findings),
            _shortfalls=[(each.site, each.measure) for each in shortfalls],
            _reliability=reliability,
        )

    def _report(self, threshold: float | None) -> pd.DataFrame:
        study = self.study
        n_resamples = np.clip(
            _RESAMPLED_ROWS // len(study.sites), _FEWEST_RESAMPLES, _MOST_RESAMPLES
        )
        return environment_report(
            study.y_true,
            study.y_prob,
            threshold=threshold,
            n_resamples=n_resamples,
            random_state=self.seed,
            **self.rows,
            **self.target,
        )

    def _forecast(self, threshold: float | None) -> pd.DataFrame:
        study = self.study
        if self.n_sites < MIN_ENVIRONMENTS:
            raise ValueError(
                f"It takes {MIN_ENVIRONMENTS} sites, and the rows are from {self.n_sites}."
            )
        new: dict[str, Any] = {}
        if self.is_for_new_site:
            new = {"y_prob_new": study.y_prob_new, "clusters_new": study.new_units}
        forecast = environment_forecast(
            study.y_true, study.y_prob, threshold=threshold, **new, **self.rows, **self.target
        )
        self.findings += _findings.of_forecast(forecast, self.n_sites, self.is_top_label)
        if threshold is not None:
            self.findings += _findings.of_own_threshold(forecast, threshold)
        return forecast

    def _recalibration(self, report: pd.DataFrame | None) -> CalibratorComparison | None:
        study = self.study
        level = [] if report is None else _findings.of_level(report)
        self.findings += level
        if study.is_numeric:
            return None
        if self.n_sites < 2:
            raise ValueError("It is judged on a site that is left out, and there is only one.")
        comparison = compare_calibrators(
            "precomputed", study.y_prob, study.y_true, candidates=_CORRECTIONS, **self.rows
        )
        (verdict,) = _findings.of_recalibration(comparison.table, comparison.best_name)
        if verdict.is_problem or not level:  # a correction that is shown to help says more
            self.findings = [*(each for each in self.findings if each not in level), verdict]
        return comparison

    def _threshold(self, metric: str, target: float, confidence: float) -> RobustThreshold | None:
        study = self.study
        if study.is_numeric:
            return None
        if self.is_top_label:
            raise ValueError("There are more than two classes. Name the one to flag as pos_label.")
        rows, caveat = dict(self.rows), ""
        if self.n_sites == 1:
            rows["groups"] = None
        elif confidence > (highest := highest_confidence(self._sites_that_count(metric))):
            needed = math.ceil(round(confidence / (1 - confidence), 6))
            caveat = f"A confidence of {percent(confidence)} would take {needed:,} sites."
            confidence = max(math.floor(100 * highest) / 100, 0.5)
        if self.is_for_new_site and self.n_sites > 1:
            rows |= {"y_score_new": study.y_prob_new, "clusters_new": study.new_units}
        result = robust_threshold(
            study.y_true,
            study.y_prob,
            metric=metric,
            target=target,
            confidence=confidence,
            **rows,
        )
        self.findings += _findings.of_threshold(result, metric, caveat)
        return result

    def _sites_that_count(self, metric: str) -> int:
        """A site needs two events to tell of sensitivity, and likewise for specificity."""
        study = self.study
        classes = {"sensitivity": [True], "specificity": [False]}.get(metric, [False, True])
        needed = np.isin(study.y_true, classes)
        pairs = np.unique(study.units[needed] * self.n_sites + study.sites[needed])
        return int(np.count_nonzero(np.bincount(pairs % self.n_sites) >= 2))

    def _shortcuts(self, is_wanted: bool) -> pd.DataFrame | None:
        study, model = self.study, self.study.model
        if not is_wanted:
            raise ValueError("The search was switched off.")
        if model.fitted is None:
            raise ValueError("X holds predictions only.")
        if model.classes is None:
            raise ValueError("The search is for classes, and the target is a number.")
        own = getattr(model.unfrozen(), "best_estimator_", model.unfrozen())
        can_copy = own is not None and is_trainable_classifier(own)
        report = find_shortcuts(
            study.X,
            model.classes[study.labels],
            estimator=clone(own) if can_copy else None,
            X_unlabeled=study.X_new,
            max_cues=_MOST_CUES,
            max_samples=_SEARCHED_ROWS,
            random_state=self.seed,
            **self.rows,
        )
        table = own_reliance(report, study, self.rng)
        self.findings += _findings.of_shortcuts(table)
        return table

    def _summary(
        self, report: pd.DataFrame, forecast: pd.DataFrame | None, threshold: float | None
    ) -> EnvironmentSummary:
        if self.study.is_numeric:
            return EnvironmentSummary(report, forecast, ["rmse", "bias", "slope", "r2"])
        measures = ["observed_expected", "slope", "auc"]
        measures += ["accuracy"] if self.is_top_label else []
        measures += ["sensitivity", "specificity"] if threshold is not None else []
        return EnvironmentSummary(
            report, forecast, measures, "Correct" if self.is_top_label else "Events"
        )

    def _subject(self) -> str:
        study, model = self.study, self.study.model
        last = getattr(model.unfrozen(), "steps", [(None, model.unfrozen())])[-1][1]
        name = (
            "predictions"
            if model.fitted is None
            else "a model"
            if last is None
            else type(last).__name__
        )
        subject = (
            f"{name} on {counted(len(study.sites), 'row')} from {counted(self.n_sites, 'site')}"
        )
        if study.X_new is not None:
            subject += f", and {len(study.new_predictions):,} from a new site"
        if model.classes is not None and model.positive is not None:
            event = model.classes.tolist()[model.positive]
            subject += "" if event == 1 else f'. An event is "{printable(event)}"'
        return subject
