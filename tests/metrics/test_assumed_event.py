"""Of "sepsis" and "well", sorted order would make "well" the class that a threshold flags."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

from skunderspec import metrics
from skunderspec.model_selection import leave_one_environment_out
from skunderspec.plotting import DecisionCurveDisplay

RNG = np.random.default_rng(0)
X, SITES = RNG.normal(size=(900, 1)), np.arange(900) % 3
Y = np.where(RNG.logistic(size=900) < 2 * X[:, 0] - 2, "sepsis", "well")
MODEL = LogisticRegression().fit(X, Y)
BOTH = MODEL.predict_proba(X)
CALLS = {
    "report": lambda **k: metrics.environment_report(Y, BOTH, groups=SITES, **k),
    "forecast": lambda **k: metrics.environment_forecast(Y, BOTH, groups=SITES, **k),
    "score": lambda **k: metrics.environment_score(Y, BOTH, groups=SITES, metric="ppv", **k),
    "net benefit": lambda **k: metrics.net_benefit(Y, BOTH, **k),
    "curve": lambda threshold: DecisionCurveDisplay.from_predictions(Y, BOTH, groups=SITES),
    "scorer": lambda **k: metrics.make_environment_scorer("npv", **k)(MODEL, X, Y, groups=SITES),
    "left out": lambda **k: leave_one_environment_out(MODEL, X, Y, groups=SITES, **k),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_common_class_is_not_assumed_to_be_the_event(name, routing):
    with pytest.raises(ValueError, match="pos_label='sepsis' or pos_label='well'"):
        CALLS[name](threshold=0.2)


def test_a_named_event_is_measured(routing):
    options = {"threshold": 0.2, "pos_label": "sepsis"}
    is_sick, is_flagged = Y == "sepsis", BOTH[:, 0] >= 0.2
    expected = [recall_score(is_sick[at == SITES], is_flagged[at == SITES]) for at in range(3)]
    scorer = metrics.make_environment_scorer("sensitivity", **options)
    assert scorer(MODEL, X, Y, groups=SITES) == pytest.approx(min(expected))
    assert CALLS["report"](n_resamples=0, **options)["sensitivity"].tolist() == expected
    assert CALLS["left out"](**options)["sensitivity"].to_numpy() == pytest.approx(
        expected, abs=0.1
    )
