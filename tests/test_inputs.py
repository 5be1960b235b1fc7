"""Every estimator takes X and y as people really keep them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from skunderspec.calibration import ModelAdapter
from tests import cases
from tests.cases import each, fit, fitted_output, output, site_data

pytestmark = cases.QUIET
X, Y, SITES = site_data()
NAMES = ["<b>age", "$cost$", "_id", "d", "e", "f"]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def shuffled_index(container):
    return container.set_axis(np.random.default_rng(len(container.shape)).permutation(len(X)))


CONTAINERS = {
    "float32, int32": (X.astype(np.float32), Y.astype(np.int32)),
    "float16": (X.astype(np.float16), Y),
    "lists": (X.tolist(), Y.tolist()),
    "pandas": (shuffled_index(pd.DataFrame(X, columns=NAMES)), shuffled_index(pd.Series(Y))),
    "nullable": (pd.DataFrame(X, dtype="Float64"), pd.Series(Y, dtype="Int64")),
    "polars": (pl.DataFrame(X, schema=NAMES), pl.Series(Y)),
    "read-only": (read_only(X), read_only(Y)),
    "column-major": (np.asfortranarray(X), Y),
    "reversed view": (X[::-1].copy()[::-1], Y[::-1].copy()[::-1]),
    "sparse": (sparse.csc_matrix(X), Y),
}


@each(cases.EVERY)
def test_containers_give_the_result_of_a_plain_array(case):
    expected = fitted_output(case.make(), X, Y, SITES)
    for kind, (rows, labels) in CONTAINERS.items():
        found = fitted_output(case.make(), rows, labels, SITES)
        assert_allclose(found, expected, atol=2e-3, err_msg=kind)


@each(cases.EVERY)
def test_integer_and_boolean_columns(case):
    for rows in ((8 * X).astype(np.int8), X > 0):
        expected = fitted_output(case.make(), rows.astype(float), Y, SITES)
        assert_allclose(fitted_output(case.make(), rows, Y, SITES), expected, atol=1e-6)


@each(cases.EVERY)
def test_a_read_only_memory_map(case, tmp_path):
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    expected = fitted_output(case.make(), np.array(mapped), Y, SITES)
    assert_allclose(fitted_output(case.make(), mapped, Y, SITES), expected, atol=1e-6)


@each(cases.EVERY)
def test_inputs_are_not_modified(case):
    originals = (X, Y, SITES, 1.0 + SITES)
    *given, weights = copies = [array.copy() for array in originals]
    fitted_output(case.make(), *given, sample_weight=weights)
    for copy, original in zip(copies, originals, strict=True):
        assert_array_equal(copy, original)


@each(cases.EVERY)
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_feature_names_are_kept_and_checked(case, library):
    frame = CONTAINERS[library][0]
    estimator = fit(case.make(), frame, Y, SITES)
    assert list(estimator.feature_names_in_) == NAMES
    with pytest.raises(ValueError, match="feature names"):
        output(estimator, frame[NAMES[::-1]])


@each([*cases.CLASSIFIERS, cases.THRESHOLD])
def test_any_labels_give_the_same_probabilities(case):
    plain = fit(case.make(), X, Y, SITES)
    words = np.array(["no", "yes"])[Y]
    relabelled = [np.array(pair)[Y] for pair in ([5, 7], [-1, 1], [False, True])]
    for labels in [*relabelled, words, pd.Series(words), pd.Series(words, dtype="category")]:
        estimator = fit(case.make(), X, labels, SITES)
        assert_allclose(estimator.predict_proba(X), plain.predict_proba(X))
        assert_array_equal(estimator.predict(X), np.unique(labels)[plain.predict(X)])


@each([*cases.CLASSIFIERS, cases.THRESHOLD])
def test_a_missing_label_is_refused(case):
    with pytest.raises(ValueError, match=r"missing .* in 1 row"):
        fit(case.make(), X, [None, *np.array(["no", "yes"])[Y[1:]]], SITES)


@each(cases.EVERY)
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_text_column_where_numbers_were_fitted_is_named(case, library):
    frame, words = CONTAINERS[library][0], ["low", "high"] * 120
    estimator = fit(case.make(), frame, Y, SITES)
    if library == "pandas":
        spoiled = frame.assign(e=pd.Categorical(words))
    else:
        spoiled = frame.with_columns(e=pl.Series(words))
    with pytest.raises(ValueError, match="column 'e' holds 'low'"):
        output(estimator, spoiled)


@each([*cases.NETWORKS, cases.PCA, cases.REWEIGHTED])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_one_bad_cell_is_refused(case, value, word):
    spoiled = X.copy()
    spoiled[7, 2] = value
    with pytest.raises(ValueError, match=word):
        fit(case.make(), spoiled, Y, SITES)
    with pytest.raises(ValueError, match=word):
        output(fit(case.make(), X, Y, SITES), spoiled)


@each(cases.EVERY)
@pytest.mark.parametrize(
    ("weights", "message"),
    [(np.ones(3), "one weight per row"), (SITES - 1, "negative in 80 rows"), (0 * Y, "zero")],
)
def test_bad_weights_are_refused(case, weights, message):
    with pytest.raises(ValueError, match=message):
        fit(case.make(), X, Y, SITES, sample_weight=weights)


@each([*cases.SUPERVISED_NETWORKS, cases.REWEIGHTED])
def test_labels_of_weightless_rows_change_nothing(case):
    weights = np.arange(len(Y)) % 4 > 0
    expected = fitted_output(case.make(), X, Y, SITES, sample_weight=weights)
    flipped = np.where(weights, Y, 1 - Y)
    assert_array_equal(
        fitted_output(case.make(), X, flipped, SITES, sample_weight=weights), expected
    )


@each(cases.SUPERVISED_NETWORKS)
def test_a_column_in_millions_and_a_constant_one_do_no_harm(case):
    rows, labels, sites = site_data(900)
    awkward = np.column_stack([rows * [1, 1e6, 1, 1, 1, 1e6] + [0, 0, 1e6, 0, 0, 0], [3] * 900])
    scores = [
        fit(
            case.make(max_iter=150 if case is cases.ENSEMBLE else 30),
            data[:600],
            labels[:600],
            sites[:600],
        ).score(data[600:], labels[600:])
        for data in (rows, awkward)
    ]
    assert scores[0] > (0.3 if case is cases.REGRESSOR else 0.75)
    assert scores[1] > scores[0] - 0.05


@each([cases.ADAPTED, cases.REWEIGHTED])
def test_the_scale_of_a_column_changes_nothing(case):
    fixed = (
        {"estimator": ModelAdapter(first_column, output="logit")} if case is cases.ADAPTED else {}
    )
    expected = fitted_output(case.make(**fixed), X, Y, SITES)
    awkward = X * [1, 1e6, 1, 1e-6, 1, 1] + [0, 0, 1e6, 0, 0, 0]
    assert_allclose(fitted_output(case.make(**fixed), awkward, Y, SITES), expected, atol=1e-4)


@each([cases.REWEIGHTED, cases.CLOVE, cases.IRM])
def test_a_wild_cell_hardly_moves_the_other_rows(case):
    linear = {"hidden_layer_sizes": (), "max_iter": 100} if case in cases.NETWORKS else {}
    spoiled = X.copy()
    spoiled[7, 0] = 99999
    found = fitted_output(case.make(**linear), spoiled, Y, SITES)
    expected = fitted_output(case.make(**linear), X, Y, SITES)
    assert np.abs(found - expected)[8:].mean() < 0.02


def first_column(X):
    return X[:, 0]
