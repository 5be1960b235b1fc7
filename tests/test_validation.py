"""The checks that every estimator and metric shares."""

from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from skunderspec._columns import check_number_columns, naming_text_columns
from skunderspec._validation import as_one_column, encode_groups

TABLE = {"hospital": ["b", "a", "b", "a", "b"], "floor": [10, 9, 9, 9, 10]}


@pytest.mark.parametrize(
    "groups",
    [
        pd.DataFrame(TABLE, index=[4, 4, 2, 1, 0]),
        pd.DataFrame(TABLE).astype("category"),
        pd.MultiIndex.from_frame(pd.DataFrame(TABLE)),
        pl.DataFrame(TABLE),
        pd.DataFrame(TABLE).to_numpy(),
        list(zip(*TABLE.values(), strict=True)),
    ],
    ids=["pandas", "categorical", "index", "polars", "array", "pairs"],
)
def test_combinations_are_named_and_sorted_by_column(groups):
    names, codes = encode_groups(groups, 5)
    assert names.tolist() == ["a, 9", "b, 9", "b, 10"]
    assert codes.tolist() == [2, 0, 1, 0, 2]
    assert LeaveOneGroupOut().get_n_splits(groups=as_one_column(groups)) == 3


def test_each_column_keeps_its_type():
    frame = pd.DataFrame({"year": [2024], "dose": [0.5], "day": pd.to_datetime(["2024-03-01"])})
    assert encode_groups(frame, 1).names.tolist() == ["2024, 0.5, 2024-03-01"]


@given(st.lists(st.tuples(*[st.sampled_from(["a", "a, a", "1", 1])] * 3), min_size=1))
def test_rows_share_a_name_only_if_they_agree_in_every_column(rows):
    names, codes = encode_groups(rows, len(rows))
    assert len(set(names)) == len(set(rows)) == len(set(zip(codes, rows, strict=True)))


def test_a_row_that_lacks_any_part_of_its_label_is_counted_once():
    frame = pd.DataFrame({"hospital": ["a", None, " ", "b"], "year": [1, np.nan, 2, np.nan]})
    with pytest.raises(ValueError, match=r"missing .* in 3 rows"):
        encode_groups(frame, 4)


NUMBERS = pd.DataFrame({"age": np.arange(40.0), "dose": np.arange(40.0) % 7})
LABELS = np.arange(40) % 2


@pytest.mark.parametrize("values", [pd.Categorical(["1", "2"] * 20), ["1", "2"] * 20])
def test_text_that_spells_numbers_is_read_as_numbers(values):
    checked = check_number_columns(NUMBERS.assign(dose=values))
    assert np.asarray(checked, dtype=float)[:3, 1].tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("model", "dtype"),
    [*product([LogisticRegression, LGBMClassifier], ["category", "string"]), (XGBClassifier, "O")],
)
def test_a_model_that_fails_on_text_gets_the_column_named(model, dtype):
    fitted = model().fit(NUMBERS, LABELS)
    X = NUMBERS.assign(dose=pd.Series(["low", "high"] * 20, dtype=dtype))
    with pytest.raises(ValueError, match="column 'dose' holds 'low'"), naming_text_columns(X):
        fitted.predict_proba(X)


def test_the_models_own_error_comes_first_and_the_column_that_it_quotes_is_named():
    frame = NUMBERS.assign(ward=["east", "west"] * 20)
    encoder = make_column_transformer((OneHotEncoder(), ["ward"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression()).fit(frame, LABELS)
    X = frame.assign(dose="low")
    with pytest.raises(ValueError, match=r"dates: column 'dose' holds 'low'\. "):  # noqa: SIM117
        with naming_text_columns(X):
            model.predict(X)
    with pytest.raises(ValueError, match=r"^Found unknown categories"), naming_text_columns(frame):
        model.predict(frame.assign(ward="north"))
