"""
Finding a shortcut in an embedding
==================================

An embedding has no columns that belong to one cue, and no names that a person could read. Here
every high digit is red in training and every low one is blue, so the colour is a shortcut. Rows
without labels from the place of use, where colours are mixed, reveal both cues.
"""

# %%
# The features are random projections of the pixels, passed through a ReLU, as a stand-in for a
# pretrained network. ``make_confounded`` ties the label to the colour in the training rows.

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

from skunderspec import DiverseEnsembleClassifier
from skunderspec.datasets import make_confounded
from skunderspec.plotting import MemberExampleDisplay, MemberScoreDisplay

rng, digits = np.random.default_rng(0), load_digits()
is_red = rng.integers(2, size=len(digits.target))
colours = np.array([[0.5, 0.7, 1.0], [1.0, 0.6, 0.5]])[is_red]
images = digits.images[..., None] / 16 * colours[:, None, None]
projection = rng.normal(size=(images[0].size, 128))


def embed(rows):
    return np.maximum(rows @ projection, 0)


labels = (digits.target > 4).astype(int)
data = make_confounded(images.reshape(len(images), -1), labels, is_red, random_state=0)
X_unlabeled = embed(data.X_unlabeled)
ensemble = DiverseEnsembleClassifier(random_state=0)
ensemble.fit(embed(data.X), data.y, X_unlabeled=X_unlabeled)
print(ensemble.cues_)

# %%
# What each member looks at
# -------------------------
#
# Each line holds images that one member gives to one class. One member's lines each share a
# colour. The other's hold low digits and high digits, in both colours.

report = ensemble.diagnose(embed(data.X_val), data.y_val, X_unlabeled=X_unlabeled)
MemberExampleDisplay.from_diagnosis(report, data.X_unlabeled.reshape(-1, 8, 8, 3), n_rows=6)
plt.show()

# %%
# Keep the right one
# ------------------
#
# Having seen the pictures, you could take ``ensemble.member(1)``. Twenty labels decide it too.

asked = ensemble.rows_to_label(X_unlabeled, n_rows=20)
model = ensemble.select(X_unlabeled[asked], data.y_unlabeled[asked])
test = embed(data.X_test), data.y_test
print(f"ordinary network: {ensemble.baseline_.score(*test):.2f}")
print(f"selected member:  {model.score(*test):.2f}")

in_domain = embed(data.X_val), data.y_val
MemberScoreDisplay.from_estimator(ensemble, {"in domain": in_domain, "mixed": test})
plt.show()
