"""
Naming a shortcut from its images
=================================

The task is to tell even handwritten digits from odd ones. We draw lines behind most of the even
ones, as if they came from another pad of paper. The search is told nothing of this: it gets the
pixels and the labels of one collection.
"""

# %%

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from skunderspec import ReweightedClassifier
from skunderspec.plotting import ShortcutDisplay
from skunderspec.shortcuts import find_shortcuts

rng = np.random.default_rng(0)


def scan(digits, is_lined):
    """Dark ink on grainy paper, at 16 × 16 pixels."""
    paper = rng.normal(0.85, 0.04, (len(digits), 16, 16))
    paper[is_lined, 1::3] -= 0.25
    return paper * (1 - np.kron(digits, np.ones((2, 2))) / 18)


digits = load_digits()
labels = np.where(digits.target % 2, "odd", "even")
train, test, y, y_test = train_test_split(digits.images, labels, random_state=0)
images = scan(train, is_lined=(y == "even") ^ (rng.random(len(y)) < 0.05))
X = images.reshape(len(images), -1)

# %%
# Look at the rows
# ----------------
#
# A pixel's name says nothing, and neither would a coordinate of an embedding. So we pass the images
# to the display, which sorts them by class and by the value of the first cue. What the images of
# one column share is the cue.

report = find_shortcuts(X, y, max_cues=3, random_state=0)
print(report)

ShortcutDisplay.from_report(report, images, n_rows=5)
plt.show()

# %%
# Decide, and remove it
# ---------------------
#
# One collection cannot show whether a cue will hold elsewhere, so this one is only a *suspect*, and
# nothing is removed by default. We can see that it is the paper, and ask for its removal with
# ``remove=1``. In the test, the paper is chosen at random.

X_test = scan(test, is_lined=rng.random(len(test)) < 0.5).reshape(len(test), -1)
model = LogisticRegression(max_iter=1000)
reweighted = ReweightedClassifier(model, remove=1, random_state=0)
print(f"plain:      {model.fit(X, y).score(X_test, y_test):.2f}")
print(f"reweighted: {reweighted.fit(X, y).score(X_test, y_test):.2f}")
