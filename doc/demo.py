"""What ``make demo`` runs: find a shortcut, audit a model and adapt it, on generated hospitals."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import brier_score_loss
from sklearn.utils import Bunch

from skunderspec import AdaptedClassifier, ReweightedClassifier
from skunderspec.datasets import make_hospitals
from skunderspec.inspection import audit
from skunderspec.plotting import EnvironmentReportDisplay, ShortcutDisplay

OUTPUT = Path("demo_output")


def find_a_shortcut(model: Any, data: Bunch) -> None:
    print("1. Find a shortcut. The model predicts sepsis, and was trained at four hospitals.\n")
    reweighted = ReweightedClassifier(clone(model), random_state=0)
    reweighted.fit(data.X, data.y, groups=data.groups)
    print(reweighted.shortcuts_)
    ShortcutDisplay.from_report(reweighted.shortcuts_).figure_.savefig(OUTPUT / "shortcuts.png")
    before, after = (each.score(data.X_test, data.y_test) for each in (model, reweighted))
    print(f"\nAt a hospital that orders the test at random, the model is right for {before:.0%} of")
    print(f"the patients. Trained without the shortcut, it is right for {after:.0%}.")


def audit_the_model(model: Any, data: Bunch) -> None:
    print("\n2. Audit the first model, on labelled patients from ten other hospitals.\n")
    result = audit(model, data.X_val, data.y_val, groups=data.groups_val)
    print(result)
    result.to_html(OUTPUT / "audit.html")
    display = EnvironmentReportDisplay(result.summary.report, result.summary.forecast)
    display.plot(metrics=["auc", "observed_expected"]).figure_.savefig(OUTPUT / "audit.png")


def adapt_the_model(model: Any, data: Bunch) -> None:
    print("\n3. Adapt it with a few labels from the hospital that tests at random.")
    print("   Brier score on its other patients, lower is better:\n")
    X, y, scores = data.X_test, data.y_test, {}
    for n in (20, 100):
        models = {
            "as it is": model,
            "the labels alone": clone(model).fit(X[:n], y[:n]),
            "adapted": AdaptedClassifier(FrozenEstimator(model)).fit(X[:n], y[:n]),
        }
        scores[f"{n} labels"] = {
            name: brier_score_loss(y[100:], fitted.predict_proba(X[100:])[:, 1])
            for name, fitted in models.items()
        }
    print(pd.DataFrame(scores).round(3))


if __name__ == "__main__":
    plt.switch_backend("agg")
    OUTPUT.mkdir(exist_ok=True)
    hospitals = make_hospitals(random_state=0)
    boosting = HistGradientBoostingClassifier(max_iter=30, max_depth=3, random_state=0)
    boosting.fit(hospitals.X, hospitals.y)
    for job in find_a_shortcut, audit_the_model, adapt_the_model:
        job(boosting, hospitals)
    print(f"\nThe audit's page is {OUTPUT / 'audit.html'}, and the plots are beside it.")
