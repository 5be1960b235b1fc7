import numpy as np
import pytest
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import validate_data

from skunderspec.calibration import (
    AdaptedClassifier,
    CustomCalibrator,
    IdentityCalibrator,
    RobustIsotonicCalibrator,
    RobustLogisticCalibrator,
)


class Rule(ClassifierMixin, BaseEstimator):
    """It learns the classes and the columns, and nothing else."""

    def fit(self, X, y):
        self.classes_ = np.unique(validate_data(self, X, y, accept_sparse=True)[1])
        return self

    def predict_proba(self, X):
        X = validate_data(self, X, accept_sparse=True, reset=False)
        sums = np.tanh(X @ np.ones(X.shape[1]))
        return softmax(np.outer(sums, np.linspace(0, 1, len(self.classes_))), axis=1)


class FrozenForAnyData(FrozenEstimator):
    """Each check brings its own data, which no one frozen model could serve."""

    def fit(self, X, y):
        return FrozenEstimator(Rule().fit(X, y))

    def __sklearn_tags__(self):
        return get_tags(LogisticRegression())


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        RobustIsotonicCalibrator(),
        RobustLogisticCalibrator(),
        RobustLogisticCalibrator(method="temperature", cv=2),
        RobustLogisticCalibrator(method="intercept", cv=2),
        IdentityCalibrator(cv=2),
        CustomCalibrator(method=LogisticRegression(), cv=2),
        AdaptedClassifier(FrozenForAnyData(Rule())),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)
