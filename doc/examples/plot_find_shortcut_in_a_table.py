"""
Finding a shortcut in a table
=============================

At four hospitals, doctors order a lactate test mostly for patients who look ill. A model can then
predict sepsis from whether the test was ordered, and fails at a hospital that tests at random. The
patients here are generated.
"""

# %%

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from skunderspec import ReweightedClassifier
from skunderspec.datasets import make_hospitals
from skunderspec.plotting import ShortcutDisplay
from skunderspec.shortcuts import find_shortcuts

data = make_hospitals(random_state=0)
X, y, hospitals = data.X, data.y, data.groups
print(X.head())

# %%
# What does the model lean on?
# ----------------------------
#
# The search takes the table as it is, with its text and gaps. A *cue* is something that agrees with
# the label in most rows. The model is nearly always right where the test's presence agrees, and
# mostly wrong elsewhere. That alone would make it a suspect. It is a shortcut because the hospitals
# differ in how often it agrees. The pulse, a sound predictor, agrees equally often everywhere, and
# so it is no more than a suspect.

model = HistGradientBoostingClassifier(max_iter=30, max_depth=3, learning_rate=0.2, max_bins=16)
report = find_shortcuts(X, y, estimator=model, groups=hospitals, max_cues=3, random_state=0)
print(report)

# %%

ShortcutDisplay.from_report(report)
plt.show()

# %%
# Train without it
# ----------------
#
# ``ReweightedClassifier`` runs the same search, and weights the rows so that each shortcut says
# nothing about the label. That costs accuracy where the habit holds, and gains where it does not.

models = {
    "plain": model.fit(X, y),
    "reweighted": ReweightedClassifier(model, random_state=0).fit(X, y, groups=hospitals),
}
tests = {
    "similar hospitals": (data.X_val, data.y_val),
    "tests at random": (data.X_test, data.y_test),
}
auc = {
    place: [roc_auc_score(ill, fitted.predict_proba(rows)[:, 1]) for fitted in models.values()]
    for place, (rows, ill) in tests.items()
}
print(pd.DataFrame(auc, index=pd.Index(models, name="AUC")).round(2))
