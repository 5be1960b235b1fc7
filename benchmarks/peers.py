"""Our metrics equal those of the peers that have them, on the stroke trial's 17 countries.

Needs the ``bench`` extra and dcurves, whose own dependencies hold pandas below version 3.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch
from dcurves import dca
from fairlearn.metrics import MetricFrame, true_negative_rate
from netcal.metrics import ECE, MMCE
from scipy.special import logit
from sklearn import metrics as sk
from torchmetrics.functional.classification import binary_calibration_error

from benchmarks._left_out_scores import left_out_scores
from benchmarks._report import show
from skunderspec import metrics

THRESHOLD = 0.6
Comparison = tuple[str, str, Any, Any]  # the peer, the subject, our values and theirs


def by_country(y: np.ndarray, p: np.ndarray, countries: np.ndarray) -> Iterator[Comparison]:
    report = metrics.environment_report(y, p, groups=countries, threshold=THRESHOLD, n_resamples=0)
    parts = [(y[countries == name], p[countries == name]) for name in report.index]

    scores = {"brier": sk.brier_score_loss, "log_loss": sk.log_loss, "auc": sk.roc_auc_score}
    theirs = [[score(*part) for score in scores.values()] for part in parts]
    yield "scikit-learn", "Brier score, log loss, AUC", report[list(scores)], theirs

    family = sm.families.Binomial()
    slopes = [sm.GLM(y, sm.add_constant(logit(p)), family).fit().params[1] for y, p in parts]
    shifts = [sm.GLM(y, np.ones(len(y)), family, logit(p)).fit().params[0] for y, p in parts]
    yield "statsmodels", "slope, intercept", report[["slope", "intercept"]].T, [slopes, shifts]

    rates = {"sensitivity": sk.recall_score, "specificity": true_negative_rate}
    rates["ppv"] = sk.precision_score
    frame = MetricFrame(
        metrics=rates, y_true=y, y_pred=p >= THRESHOLD, sensitive_features=countries
    )
    yield "fairlearn", "sensitivity, specificity, PPV", report[list(rates)], frame.by_group

    theirs = [binary_calibration_error(torch.tensor(p), torch.tensor(y)).item() for y, p in parts]
    yield "torchmetrics", "ECE", report["ece"], theirs
    yield "netcal", "ECE", report["ece"], [ECE(15).measure(p, y) for y, p in parts]
    small = [part for part in parts if len(part[0]) < 1000]  # netcal's memory grows as rows²
    ours = [metrics.maximum_mean_calibration_error(*part, kind="top_label") for part in small]
    yield "netcal", "MMCE", ours, [MMCE().measure(np.c_[1 - p, p], y) for y, p in small]


def decision_curves(y: np.ndarray, p: np.ndarray) -> Iterator[Comparison]:
    thresholds, rows = [step / 100 for step in range(100)], pd.DataFrame({"y": y, "model": p})
    for prevalence in (None, 0.2):
        curves = dca(rows, "y", ["model"], thresholds, prevalence=prevalence).set_index("model")
        for name, risks in (("model", p), ("all", np.ones(len(p)))):
            ours = metrics.net_benefit(y, risks, threshold=thresholds, prevalence=prevalence)
            subject = f"net benefit of {name}, prevalence={prevalence}"
            yield "dcurves", subject, ours, curves.loc[name, "net_benefit"]


def main() -> None:
    y, p, countries = left_out_scores("ist_stroke", seed=0)
    gaps = {
        (peer, subject): np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).max()
        for peer, subject, ours, theirs in [
            *by_country(y, p, countries),
            *decision_curves(y, p),
        ]
    }
    show("Agreement with the peers", pd.Series(gaps).to_frame("largest difference"))


if __name__ == "__main__":
    main()
