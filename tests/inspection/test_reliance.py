"""The audit blames a model only for what its own predictions show."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.special import expit
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

from skunderspec.calibration import ModelAdapter
from skunderspec.datasets import make_two_bit
from skunderspec.inspection import audit
from skunderspec.inspection._reliance import own_reliance
from skunderspec.inspection._study import read_study
from skunderspec.shortcuts import find_shortcuts


def test_a_reweighted_model_is_cleared_with_its_own_figures(monkeypatch):
    monkeypatch.setattr("skunderspec.inspection._audit._RESAMPLED_ROWS", 0)
    old, data = make_two_bit(2000, random_state=0), make_two_bit(2000, random_state=1)
    weights = find_shortcuts(old.X, old.y, groups=old.groups, random_state=0).weights("x1")
    mended = LogisticRegression().fit(old.X, old.y, sample_weight=weights)
    result = audit(mended, data.X, data.y, groups=data.groups)
    assert "No shortcut was found." in result.findings
    cue = result.shortcuts.set_index("name").loc["x1"]
    right, fails = mended.predict(data.X) == data.y, (data.X[:, 1] > 0) != data.y
    own = np.mean([right[fails & (data.y == label)].mean() for label in (0, 1)])
    assert cue["accuracy_fails"] == pytest.approx(own)
    assert abs(cue["reliance"]) < 0.05


@cache
def searched(is_sparse):
    """A test is ordered for the ill and for those with a fast pulse, and is recorded twice."""
    rng, sites = np.random.default_rng(0), np.arange(2000) % 2
    y, noise = rng.integers(2, size=2000), rng.normal(size=2000)
    tested = rng.logistic(size=2000) < np.where(sites, 5, 1) * (2 * y - 1) + noise
    X = np.column_stack([y - 0.5 + noise, tested - 0.5, tested - 0.5])
    X = sparse.csr_array(X) if is_sparse else pd.DataFrame(X, columns=["pulse", "tested", "twin"])
    return X, y, sites, find_shortcuts(X, y, groups=sites, max_cues=1, random_state=0)


def judged(function, is_sparse=False):
    X, y, sites, report = searched(is_sparse)
    assert report.table["verdict"][0] != "harmless"
    study = read_study("audit", ModelAdapter(function), X, y, sites, None, None, None)
    return own_reliance(report, study, np.random.default_rng(0)).iloc[0]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_sound_model_is_not_blamed_for_a_cue_that_goes_with_its_column(is_sparse):
    cue = judged(lambda X: expit(X @ np.array([1.0, 0, 0])), is_sparse)
    assert cue["accuracy_holds"] - cue["accuracy_fails"] > 0.2
    assert (cue["reliance"], cue["verdict"]) == (0, "harmless")


@pytest.mark.parametrize(
    ("coef", "is_sparse"), [([1, 2, 0], False), ([1, 0, 2], False), ([1, 0, 2], True)]
)
def test_the_reliance_is_the_true_one_whichever_record_of_the_cue_is_read(coef, is_sparse):
    cue = judged(lambda X: expit(X @ np.array(coef, float)), is_sparse)
    assert cue["reliance"] == pytest.approx(norm.cdf(1.5) - norm.cdf(-0.5), abs=0.04)
    assert cue["verdict"] != "harmless"


def test_a_rare_class_is_chosen_though_it_is_never_the_likeliest():
    X, y, _, _ = searched(False)
    fitted = LogisticRegression().fit(X, y)
    cue = judged(lambda X: fitted.predict_proba(X)[:, 1] / 10)
    assert cue["accuracy_holds"] > 0.9
    assert cue["verdict"] != "harmless"


@cache
def searched_notes():
    X, y, sites, _ = searched(False)
    notes = [
        f"Bed {row} {'fever ' * (pulse > 0)}{'Lactate, ordered ' * (tested > 0)}today"
        for row, (pulse, tested) in enumerate(zip(X["pulse"], X["tested"], strict=True))
    ]
    notes[0] = None
    return notes, y, sites, find_shortcuts(notes, y, groups=sites, max_cues=1, random_state=0)


@pytest.mark.parametrize(
    "container",
    [list, pd.Series, np.array, pd.DataFrame, pl.DataFrame, lambda notes: pa.table({"a": notes})],
)
@pytest.mark.parametrize("word", ["fever", "Lactate", "ordered"])
def test_a_text_model_is_blamed_only_for_a_word_that_it_reads(container, word):
    notes, y, sites, report = searched_notes()
    X = container(notes)

    def model(rows):
        assert type(rows) is type(X)
        return np.array([0.1 + 0.8 * (word in str(note)) for note in np.ravel(rows)])

    study = read_study("audit", ModelAdapter(model), X, y, sites, None, None, None)
    cue = own_reliance(report, study, np.random.default_rng(0)).iloc[0]
    assert cue["accuracy_holds"] - cue["accuracy_fails"] > 0.2
    expected = (0, "harmless") if word == "fever" else (1, "shortcut")
    assert (round(cue["reliance"], 2), cue["verdict"]) == expected
