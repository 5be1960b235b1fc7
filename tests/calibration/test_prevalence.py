import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.naive_bayes import GaussianNB

from skunderspec.calibration import shift_prevalence

RISKS, SHIFTED = np.array([0.05, 0.1, 0.15]), np.array([0.1059, 0.2, 0.2842])


def test_two_classes_in_any_shape():
    for shape in (list, lambda p: p[:, None], lambda p: np.c_[1 - p, p]):
        found = shift_prevalence(shape(RISKS), source=0.1, target=[0.8, 0.2])
        assert_allclose(found, shape(SHIFTED), atol=1e-4)


def test_it_equals_a_generative_model_with_the_other_priors(multiclass):
    X, y = multiclass.X, np.array(["low", "medium", "high"])[multiclass.y]
    model, source = GaussianNB().fit(X, y), pd.Series(y).value_counts(normalize=True)
    expected = GaussianNB(priors=[0.1, 0.7, 0.2]).fit(X, y).predict_proba(X)
    target = {"low": 0.7, "medium": 0.2, "high": 0.1}
    assert_allclose(
        shift_prevalence(model.predict_proba(X), source=source, target=target), expected
    )
    frame = pd.DataFrame(model.predict_proba(X), columns=model.classes_)[list(target)]
    assert_allclose(shift_prevalence(frame, source=source, target=target), expected[:, [1, 2, 0]])


def test_certainty_stays_unless_the_class_cannot_occur():
    assert_allclose(shift_prevalence([0, 1.0000001], source=0.5, target=0.01), [0, 1])
    assert_allclose(shift_prevalence([0.3, 1], source=0.5, target=0), [0, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_prob": [-2, 3]}, "must hold probabilities"),
        ({"y_prob": [np.nan]}, "without NaN"),
        ({"y_prob": [[0.2, 0.3, 0.5]]}, "source must be 3 shares"),
        ({"source": 0}, "strictly between"),
        ({"target": 20}, "target must be the positive class's share"),
        ({"target": "high"}, "target must be"),
        ({"target": np.nan}, "target must be"),
        ({"source": {"a": 0.5, "b": 0.5}, "target": {"a": 0.5, "c": 0.5}}, "source names"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        shift_prevalence(**{"y_prob": RISKS, "source": 0.1, "target": 0.2} | change)


def test_one_risk_gives_one_risk():
    assert shift_prevalence(0.15, source=0.1, target=0.2) == pytest.approx(0.2842, abs=1e-4)


def test_names_say_which_class_a_column_is_for():
    shares = {
        "source": {"disease": 0.1, "healthy": 0.9},
        "target": {"disease": 0.3, "healthy": 0.7},
    }
    for library in (pd.DataFrame, pl.DataFrame):
        assert_allclose(shift_prevalence(library({"disease": [0.1]}), **shares), [[0.3]])
    assert_allclose(shift_prevalence(pd.Series([0.9], name="healthy"), **shares), [0.7])
    with pytest.raises(ValueError, match="Name it for its class"):
        shift_prevalence([0.1], **shares)
    for names in ([1, 0], [True, False], ["1", "0"]):
        frame = pd.DataFrame([[0.1, 0.9]], columns=names)
        for source in (0.1, {0: 0.9, 1: 0.1}):
            assert_allclose(shift_prevalence(frame, source=source, target=0.3), [[0.3, 0.7]])
    assert_allclose(shift_prevalence([0.1], source={"no": 0.9, "yes": 0.1}, target=0.3), [0.3])


def test_one_share_that_is_clearly_the_first_columns_is_refused():
    risks = np.tile(RISKS, 7)
    with pytest.raises(ValueError, match=r"averages 0\.9"):
        shift_prevalence(np.c_[risks, 1 - risks], source=0.1, target=0.2)
