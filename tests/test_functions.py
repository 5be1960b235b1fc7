"""The functions that study labelled rows take them as the estimators do."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from skunderspec.inspection import audit, explain_environments
from skunderspec.shortcuts import find_shortcuts
from tests import cases

X, Y, SITES = cases.unstable_data()


def shortcuts(X, y, **options):
    return find_shortcuts(X, y, random_state=0, **options).table["gain"]


def explanation(X, y, **options):
    model = LogisticRegression().fit(X, y)
    return explain_environments(model, X, y, **options).table["gap"].sort_values()


def audited(X, y, **options):
    model = LogisticRegression().fit(X, y)
    return audit(model, X, y, shortcuts=False, **options).summary.report["brier"].sort_values()


pytestmark = [cases.QUIET, pytest.mark.parametrize("study", [shortcuts, explanation, audited])]


@settings(max_examples=3)
@given(
    container=st.sampled_from([pd.DataFrame, pl.DataFrame, np.ndarray.tolist]),
    labels=st.sampled_from([["no", "yes"], [5, 7], [False, True]]),
    scale=st.sampled_from([1e-3, 1e3]),
)
def test_containers_labels_and_the_weights_scale_change_nothing(study, container, labels, scale):
    patients = np.arange(len(Y)) % 180
    expected = study(X, Y, groups=SITES, clusters=patients)
    found = study(
        container(X),
        np.array(labels)[Y].tolist(),
        groups=pd.Series(np.array(["<a>", "_b", "c$"])[SITES], index=np.arange(len(Y))[::-1]),
        clusters=[f"patient {number:03}" for number in patients],
        sample_weight=np.full(len(Y), scale),
    )
    assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.arange(len(Y))}, "looks like a row id"),
        ({"groups": [None, *SITES[1:]]}, r"groups is missing .* in 1 row"),
        ({"groups": SITES, "clusters": SITES[1:]}, "clusters has shape"),
        ({"groups": SITES, "sample_weight": SITES - 1}, "negative in 120 rows"),
    ],
)
def test_faults_are_named(study, options, message):
    with pytest.raises(ValueError, match=message):
        study(X, Y, **options)
