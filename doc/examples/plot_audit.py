"""
Audit a model before it goes to a new hospital
==============================================

A sepsis model was trained at four hospitals and has been tried at ten others. An eleventh wants it,
and one call gives the review board its document.

The data is generated. Hospital C records temperatures in Fahrenheit, H never records lactate, and
the others order that test mostly for the patients who have sepsis.
"""

# %%

from sklearn.ensemble import HistGradientBoostingClassifier

from skunderspec.datasets import make_hospitals
from skunderspec.inspection import audit, explain_environments

data = make_hospitals(random_state=0)
model = HistGradientBoostingClassifier(max_iter=30, max_depth=3, max_bins=32, random_state=0)
model.fit(data.X, data.y)

# %%
# The audit
# ---------
#
# It prints its findings, and marks the problems. ``result.to_html("audit.html")`` writes the page.

result = audit(model, data.X_val, data.y_val, groups=data.groups_val)
print(result)

# %%
# In a notebook it shows as that page.

result  # noqa: B018

# %%
# The new hospital, before any label
# ----------------------------------
#
# Its first rows cannot show whether a prediction means the same there. They do show its case mix,
# and here that the pulse never reaches the model.

X_new = data.X_test.assign(pulse=float("nan"))
print(explain_environments(model, data.X_val, data.y_val, groups=data.groups_val, X_new=X_new))
