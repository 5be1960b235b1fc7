"""Columns of scores are matched to the classes by name, wherever the names tell."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from skunderspec._score_columns import (
    are_probabilities,
    named_classes,
    read_scores,
    refuse_reversed,
)

LEVELS = ["high", "low", "medium"]


def frame(names):
    return pd.DataFrame([range(len(names))], columns=names)


@pytest.mark.parametrize(
    ("names", "classes", "order"),
    [
        (["low", "medium", "high"], LEVELS, [2, 0, 1]),
        (["Low", "Medium ", "HIGH"], LEVELS, [2, 0, 1]),
        (["P(low)", "P(medium)", "P(high)"], LEVELS, [2, 0, 1]),
        (["p_moderate", "p_mild"], ["mild", "moderate"], [1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        ([1, 0], [0, 1], [1, 0]),
        (["1", "10", "2"], [1, 2, 10], [0, 2, 1]),
        (["prob_1", "prob_0"], [0.0, 1.0], [1, 0]),
        (["True", "False"], [False, True], [1, 0]),
        ([0, 1, 2], [1, 2, 3], [0, 1, 2]),
        (["column_0", "column_1"], [1, 2], [0, 1]),
        (["p1", "p2"], [0, 1], [0, 1]),
        (["x", "y", "z"], LEVELS, [0, 1, 2]),
    ],
)
def test_columns_come_in_the_order_of_the_classes(names, classes, order):
    assert read_scores(frame(names), np.array(classes)).tolist() == [order]


@pytest.mark.parametrize("table", [pl.DataFrame, pa.table])
def test_other_libraries_name_their_columns_too(table):
    scores = table({"low": [0.0], "medium": [1.0], "high": [2.0]})
    assert read_scores(scores, np.array(LEVELS)).tolist() == [[2, 0, 1]]


@pytest.mark.parametrize("names", [["low", "mid", "high"], ["low", "Low", "high"]])
def test_names_that_match_in_part_are_refused(names):
    with pytest.raises(ValueError, match=r"named 'low', .* but the classes are 'high', 'low'"):
        read_scores(frame(names), np.array(LEVELS))


def test_a_single_column_must_be_that_of_the_second_class():
    with pytest.raises(ValueError, match="named for the class 'ill'"):
        read_scores(pd.Series([0.1], name="ill"), np.array(["ill", "well"]))
    assert read_scores(pd.Series([0.1], name="well"), np.array(["ill", "well"])) == [0.1]
    assert read_scores(pd.Series([0.1], name=0), np.array([0, 1])) == [0.1]


@pytest.mark.parametrize(
    ("names", "labels", "classes"),
    [
        (["low", "medium", "high"], ["low", "medium", "low"], LEVELS),
        (["p_low", "p_medium", "p_high"], ["low"], LEVELS),
        (["7", "5", "6"], [5, 7], [5, 6, 7]),
        (["p1", "p2"], [1], None),
        ([0, 1], [0, 1], None),
    ],
)
def test_names_give_the_classes_that_the_labels_lack(names, labels, classes):
    np.testing.assert_equal(named_classes(frame(names), np.array(labels)), classes)


def test_rounding_is_forgiven():
    assert are_probabilities(np.array([-1e-9, 0.5, 1.0000001]))
    assert not are_probabilities(np.array([0.5, 1.1]))


@pytest.mark.parametrize("period", [2, 3, 1000])
def test_reversed_scores_are_seen_however_the_labels_are_spaced(period):
    codes, classes = (np.arange(12_000) % period == 0).astype(int), np.array(["ill", "well"])
    noise = np.random.default_rng(0).normal(size=12_000)
    refuse_reversed(noise, codes, classes, "")
    refuse_reversed(noise + 2 * codes, codes, classes, "")
    with pytest.raises(ValueError, match=r"those of 'well'.*AUC 0.[01].*Mend it"):
        refuse_reversed(noise - 2 * codes, codes, classes, "Mend it.")
