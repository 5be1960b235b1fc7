import pickle
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.impute import SimpleImputer

from skunderspec._table import TableVectorizer, dense

ROWS = np.arange(60)
COLUMNS = {
    "age": (20 + ROWS).tolist(),
    "lactate": [None if row % 4 == 0 else float(row % 4) for row in ROWS],
    "ward": [["ICU", "Day care", None][row % 3] for row in ROWS],
    "day": [date(1970, 1, 1) + timedelta(int(row)) for row in ROWS],
    "name": [f"Patient{row // 2} Smith{row // 2}" for row in ROWS],
    "note": [f"visit {row}: {'pain' if row % 2 else 'well'}" for row in ROWS],
    "constant": [1.0] * 60,
}
EXPECTED = {
    "age": 20 + ROWS,
    "lactate": np.where(ROWS % 4, ROWS % 4, 2),
    "day": ROWS,
    "lactate is missing": ROWS % 4 == 0,
    "ward is missing": ROWS % 3 == 2,
    "ward is 'Day care'": ROWS % 3 == 1,
    "ward is 'ICU'": ROWS % 3 == 0,
    "note has 'pain'": ROWS % 2 == 1,
    "note has 'well'": ROWS % 2 == 0,
}


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_each_feature_is_what_its_description_says(library):
    table = library(COLUMNS)
    vectorizer = TableVectorizer(table)
    assert vectorizer.describe(table) == list(EXPECTED)
    assert_allclose(vectorizer.transform(table), np.column_stack(list(EXPECTED.values())))
    assert list(map(vectorizer.column_name, vectorizer.columns)) == [k.split()[0] for k in EXPECTED]
    for text in (b"ICU", b"Smith", b"pain"):
        assert text not in pickle.dumps(vectorizer)


def test_columns_are_found_by_name_and_only_those_in_use_are_needed():
    frame = pd.DataFrame(COLUMNS)
    vectorizer = TableVectorizer(frame)
    vectorizer = vectorizer.select(np.isin(vectorizer.columns, [1, 2]))
    assert_array_equal(
        vectorizer.transform(frame[["ward", "lactate"]]), vectorizer.transform(frame)
    )
    unseen = pd.DataFrame({"ward": ["Theatre", None], "lactate": [None, np.inf]})
    assert vectorizer.transform(unseen).tolist() == [[2, 1, 0, 0, 0], [2, 1, 1, 0, 0]]
    with pytest.raises(ValueError, match="lacks the columns 'ward'"):
        vectorizer.transform(frame[["lactate"]])
    with pytest.raises(ValueError, match="column 'lactate' holds 'high'"):
        vectorizer.transform(frame.assign(lactate="high"))
    with pytest.raises(ValueError, match="has 2 features, but 7"):
        vectorizer.transform(np.ones((3, 2)))


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_a_categorical_of_integers_is_read_as_strings_are(convert):
    table = convert(pd.DataFrame({"unit": pd.Categorical(ROWS % 3)}))
    vectorizer = TableVectorizer(table)
    assert vectorizer.describe(table) == ["unit is '0'", "unit is '1'", "unit is '2'"]
    later = pd.DataFrame({"unit": [2, np.nan, 0]})
    assert vectorizer.transform(later).tolist() == [[0, 0, 1], [0, 0, 0], [1, 0, 0]]


def test_a_value_of_one_patient_is_no_feature():
    names = [f"p{row // 12}" for row in ROWS]
    assert TableVectorizer(names).describe(names)[0] == "the text is 'p0'"
    assert TableVectorizer(names, units=ROWS // 12).transform(names).shape == (60, 0)


def test_many_words_come_sparse_and_a_plain_matrix_is_not_copied():
    texts = [f"word{row % 20} and number{row}" for row in ROWS]
    assert sparse.issparse(TableVectorizer(texts).transform(texts))
    matrix = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    assert np.shares_memory(TableVectorizer(matrix).transform(matrix), matrix)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(arrays(float, (8, 4), elements=st.sampled_from([0, 0, 1, -2.5, np.nan])))
def test_dense_and_sparse_rows_equal_scikit_learns_imputer(matrix):
    filled = SimpleImputer(keep_empty_features=True).fit_transform(matrix)
    gaps = np.isnan(matrix)
    varies, counted = pd.DataFrame(matrix).nunique() > 1, np.isin(gaps.sum(axis=0), range(2, 8))
    for X in (matrix, sparse.csr_array(matrix), matrix.tolist()):
        features = TableVectorizer(X).transform(X)
        assert sparse.issparse(features) == sparse.issparse(X)
        assert_allclose(dense(features), np.c_[filled[:, varies], gaps[:, counted]])
