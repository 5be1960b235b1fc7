"""What ``make demo`` runs: find a shortcut, forecast and adapt, on scikit-learn's digits."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss

from skunderspec import AdaptedClassifier, DiverseEnsembleClassifier
from skunderspec.calibration import compare_calibrators
from skunderspec.datasets import make_collages
from skunderspec.metrics import environment_summary
from skunderspec.plotting import EnvironmentReportDisplay, MemberGradientDisplay, MemberScoreDisplay

OUTPUT = Path("demo_output")
N_KNOWN_SITES, ROWS_PER_SITE = 8, 400


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n\n{table.to_string(float_format='{:.3f}'.format, na_rep='')}", flush=True)


def find_the_shortcut() -> None:
    print("1. Find the shortcut. Each image is four real digits, and in training any one of them")
    print("   gives the label. At each target only one of them does.")
    data = make_collages(random_state=0)
    ensemble = DiverseEnsembleClassifier(random_state=0).fit(data.X, data.y)

    tests = {"all (in domain)": (data.X_val, data.y_val)}
    tests |= zip(data.cue_names, zip(data.X_test, data.y_test, strict=True), strict=True)
    names = ["ordinary network", *(f"member {m}" for m in range(ensemble.n_estimators_))]
    accuracies = {
        name: [ensemble.baseline_.score(X, y), *(ensemble.predict_members(X) == y).mean(axis=1)]
        for name, (X, y) in tests.items()
    }
    table = pd.DataFrame(accuracies, index=names)
    for cue, X, y in zip(data.cue_names, data.X_target, data.y_target, strict=True):
        table.loc["selected with 200 labels", cue] = ensemble.select(X, y).score(*tests[cue])
    show("Accuracy, by the digit that still agrees with the label:", table)

    maps = MemberGradientDisplay.from_estimator(ensemble, data.X_val, image_shape=data.image_shape)
    maps.figure_.savefig(OUTPUT / "member_gradients.png")
    MemberScoreDisplay.from_estimator(ensemble, tests).figure_.savefig(OUTPUT / "member_scores.png")


def scan(images: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple:
    """One simulated site, whose scanner has a fixed pattern of flaws and adds noise."""
    rows, flaws = rng.integers(len(images), size=ROWS_PER_SITE), rng.normal(0, 3, images.shape[1])
    return np.clip(rng.normal(images[rows] + flaws, 2), 0, 16), labels[rows]


def forecast(model: LogisticRegression, sites: list[tuple]) -> None:
    print("\n2. Forecast. A model tells odd digits from even, and was trained on clean images.")
    print("   The sites are simulated: each passes other real digits through its own scanner.\n")
    X, y = map(np.concatenate, zip(*sites, strict=True))
    groups = np.repeat([f"site {number + 1}" for number in range(len(sites))], ROWS_PER_SITE)
    summary = environment_summary(y, model.predict_proba(X), groups=groups, random_state=0)
    print(summary)
    display = EnvironmentReportDisplay(summary.report, summary.forecast).plot()
    display.figure_.savefig(OUTPUT / "forecast.png")
    best = compare_calibrators(FrozenEstimator(model), X, y, groups=groups).best_name
    print(f"\nThe recalibration that does best at sites left out: {best}")


def adapt(model: LogisticRegression, sites: list[tuple]) -> None:
    print("\n3. Adapt. A few labels arrive from a new site.")
    scores = []
    for X, y in sites:
        for n in (20, 100):
            models = {
                "as it is": model,
                "the labels alone": LogisticRegression(C=0.01, max_iter=1000).fit(X[:n], y[:n]),
                "adapted": AdaptedClassifier(FrozenEstimator(model)).fit(X[:n], y[:n]),
            }
            risks = {name: fitted.predict_proba(X[100:])[:, 1] for name, fitted in models.items()}
            scores.append({"labels": n} | {k: brier_score_loss(y[100:], risks[k]) for k in risks})
    title = f"Brier score on the other rows, lower is better (mean of {len(sites)} new sites):"
    show(title, pd.DataFrame(scores).groupby("labels").mean())


if __name__ == "__main__":
    plt.switch_backend("agg")
    OUTPUT.mkdir(exist_ok=True)
    find_the_shortcut()

    rng = np.random.default_rng(0)
    images, digits = load_digits(return_X_y=True)
    train, known, new = np.array_split(rng.permutation(len(images)), 3)
    odd = digits % 2
    model = LogisticRegression(C=0.01, max_iter=1000).fit(images[train], odd[train])
    forecast(model, [scan(images[known], odd[known], rng) for _ in range(N_KNOWN_SITES)])
    adapt(model, [scan(images[new], odd[new], rng) for _ in range(10)])
    print(f"\nThe plots are in {OUTPUT}/.")
