"""
From a trained model to the next hospital
=========================================

A risk model is in use at twelve hospitals, and a thirteenth wants it. What should that one expect?
Does acting on the model beat treating everyone? Should it be recalibrated first? And what can be
done with the first hundred labels from there?

The data is generated. Hospitals differ in their patients, in a risk that no column records, and in
how much a raised lactate means there.
"""

# %%

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss

from skunderspec import AdaptedClassifier
from skunderspec.calibration import compare_calibrators
from skunderspec.metrics import environment_forecast, environment_summary, net_benefit
from skunderspec.plotting import DecisionCurveDisplay, EnvironmentReportDisplay, ReliabilityDisplay

# sphinx_gallery_multi_image = "single"
rng = np.random.default_rng(0)
features = ["age", "lactate", "pressure", "pulse"]


def admit(hospital, n_patients, hidden_risk, lactate_effect):
    X = rng.normal([rng.normal(0, 0.3), 0, 0, 0], size=(n_patients, 4))
    log_odds = X @ [0.9, lactate_effect, -0.6, 0.3] - 1.5 + hidden_risk
    y = rng.logistic(size=n_patients) < log_odds
    return pd.DataFrame(X, columns=features).assign(hospital=hospital, y=y)


training = admit("University", 4000, hidden_risk=0, lactate_effect=1)
model = LogisticRegression().fit(training[features], training["y"])

known = pd.concat(
    admit(f"Hospital {name}", rng.integers(200, 1200), rng.normal(0, 0.6), rng.normal(1, 0.3))
    for name in "ABCDEFGHIJKL"
)
X, y, hospitals = known[features], known["y"], known["hospital"]
risk = model.predict_proba(X)

# %%
# Report and forecast
# -------------------
#
# Say that it is worth treating five patients to reach one who would have the event. The threshold
# of risk is then 1 / 5. The last two lines of the table pool the hospitals.

summary = environment_summary(y, risk, groups=hospitals, threshold=0.2, random_state=0)
print(summary)

# %%
# The model is right at the typical hospital, and ranks patients usefully at all of them. But the
# bar for the next one is wide: it may have half or twice the events that the model predicts.

EnvironmentReportDisplay(summary.report, summary.forecast).plot(
    metrics=["observed_expected", "slope", "auc", "net_benefit"], sort_by="observed_expected"
)
plt.show()

# %%
# Is it worth using?
# ------------------
#
# At each threshold, the highest line is the best policy. At 0.2 that is the model, except at
# Hospital E, where it so understates the risk that treating everyone does better. At A it is a tie.

DecisionCurveDisplay.from_predictions(y, risk, groups=hospitals, thresholds=np.arange(61) / 100)
plt.show()

# %%
# Recalibrate or not?
# -------------------
#
# Some hospitals need higher risks and others lower, so no single map helps a hospital that it was
# not fitted on. The comparison leaves the model as it is.

comparison = compare_calibrators(FrozenEstimator(model), X, y, groups=hospitals)
print(comparison.table[["brier", "change", "change_se"]].round(4))
print("Choice:", comparison.best_name)

# %%
# Before any label
# ----------------
#
# The new hospital's patients can be scored before their outcomes are known. That narrows the
# forecast of what depends on its case mix, such as the specificity, but not of its calibration.

new = admit("Riverside", 5100, hidden_risk=1, lactate_effect=0.4)
for title, scores in {
    "Any hospital": None,
    "Riverside": model.predict_proba(new[features]),
}.items():
    forecast = environment_forecast(y, risk, groups=hospitals, y_prob_new=scores, threshold=0.2)
    rows = ["observed_expected", "sensitivity", "specificity"]
    print(title, forecast.loc[rows, ["new_low", "new_high"]].round(2), sep="\n")

# %%
# Adapt at the new hospital
# -------------------------
#
# Only its own labels can tell which kind it is. This one has more events, and lactate means less.

first, later = new[:100], new[100:]
adapted = AdaptedClassifier(FrozenEstimator(model)).fit(first[features], first["y"])
print(f"The Brier score falls by {adapted.held_out_gain_:.3f} ± {adapted.held_out_gain_se_:.3f}")

# %%
# On the patients who come later, the model as trained does worse than treating everyone, and the
# adapted one better. With only four features, a new model of the hundred labels does about as well
# here. :doc:`/benchmarks/adaptation` compares the two on real data.

alone = LogisticRegression().fit(first[features], first["y"])
risks = {
    name: each.predict_proba(later[features])[:, 1]
    for name, each in {"as trained": model, "100 labels alone": alone, "adapted": adapted}.items()
}
for name, p in risks.items():
    brier, benefit = brier_score_loss(later["y"], p), net_benefit(later["y"], p, threshold=0.2)
    print(f"{name:17} Brier score {brier:.3f}, net benefit {benefit:.3f}")

both = np.tile(later["y"], 2), np.r_[risks["as trained"], risks["adapted"]]
names = np.repeat(["as trained", "adapted"], len(later))
_, (left, right) = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
ReliabilityDisplay.from_predictions(*both, groups=names, smooth=True, ax=left)
DecisionCurveDisplay.from_predictions(*both, groups=names, thresholds=np.arange(61) / 100, ax=right)
plt.show()
