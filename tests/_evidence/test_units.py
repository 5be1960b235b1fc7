import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.datasets import load_digits, make_blobs, make_swiss_roll
from sklearn.metrics import adjusted_rand_score

from skunderspec._evidence import count_evidence, find_units


def visits(n_patients, n_visits, n_columns, noise):
    rng = np.random.default_rng(0)
    patients = rng.permutation(np.repeat(np.arange(n_patients), n_visits))
    X = rng.normal(size=(n_patients, n_columns))
    y = (rng.logistic(size=n_patients) < 1.5 * X[:, 0]).astype(int)
    return X[patients] + noise * rng.normal(size=(len(patients), n_columns)), y[patients], patients


@pytest.mark.parametrize(
    "shape",
    [(90, 40, 6, 0.1), (40, 5, 6, 0.1), (40, 5, 6, 0), (1000, 5, 6, 0.1), (100, 5, 300, 0.3)],
    ids=str,
)
def test_the_visits_of_a_patient_are_found_untold(shape):
    X, y, patients = visits(*shape)
    units = find_units(X, y=y)
    assert adjusted_rand_score(patients, units) > 0.85
    assert count_evidence(units) == pytest.approx(shape[0], rel=0.15)


def test_a_raw_frame_and_a_sparse_matrix():
    X, y, patients = visits(60, 4, 8, 0.02)
    frame = pd.DataFrame(X).add_prefix("x")
    frame = frame.assign(
        row=np.arange(len(y)),
        ward=np.array(["a", "b", None])[patients % 3],
        x0=frame["x0"].mask(patients < 9),
        x1=1e6 * frame["x1"],
        day=pd.to_datetime("2024-01-01") + pd.to_timedelta(patients, "D"),
    )
    for rows in frame, pl.from_pandas(frame), sparse.csr_matrix(X), X.tolist():
        assert adjusted_rand_score(patients, find_units(rows, y=y)) > 0.9


def independent_rows():
    rng = np.random.default_rng(0)
    for n_columns in 1, 2, 6:
        X = rng.normal(size=(2000, n_columns))
        yield X, X[:, 0] > 0
    for n_columns in 2, 4, 8:
        X = rng.integers(2, size=(2000, n_columns))
        yield X, X[:, 0] ^ (rng.random(2000) < 0.2)
    yield load_digits(return_X_y=True)
    yield make_blobs(1000, n_features=50, centers=50, random_state=0)
    yield make_swiss_roll(1000, random_state=0)
    yield np.ones((50, 3)), np.arange(50) % 2
    yield {"ids": np.ones((50, 3))}, np.arange(50) % 2
    yield [f"note {row}" for row in range(50)], np.arange(50) % 2


def test_coarse_columns_tight_classes_and_manifolds_are_no_copies():
    for X, y in independent_rows():
        assert_array_equal(find_units(X, y=y), np.arange(len(y)))


def test_clusters_and_copies_are_joined():
    X, y, patients = visits(40, 5, 6, 0)
    clusters = np.where(patients < 2, "family", np.arange(len(y)).astype(str))
    assert adjusted_rand_score(np.maximum(patients, 1), find_units(X, clusters, y=y)) == 1
    with pytest.raises(ValueError, match="clusters has shape"):
        find_units(X, clusters[1:])


@pytest.mark.parametrize("seed", range(3))
def test_visits_that_overlap_do_not_chain_the_given_patients(seed):
    rng, patients = np.random.default_rng(seed), np.arange(3000) // 5
    readings = rng.normal(size=(600, 3))[patients] + 0.3 * rng.normal(size=(3000, 3))
    flags = rng.integers(2, size=(600, 6))[patients]
    X = np.column_stack([rng.normal(62, 15, 600).round()[patients], flags, readings])
    assert_array_equal(find_units(X, patients, y=readings[:, 0] > 0), patients)


def test_one_site_in_other_units_makes_no_copies_of_the_rest():
    rng, rows = np.random.default_rng(0), np.arange(1000)
    readings = rng.normal(50, 10, size=(1000, 3))
    readings[rows % 5 == 0, 0] *= 88
    readings[rng.random(1000) < 0.6, 1] = np.nan
    X = np.column_stack([readings, rng.integers(2, size=(1000, 5))])
    for clusters in None, rows:
        assert_array_equal(find_units(X, clusters, y=rng.integers(2, size=1000)), rows)


def test_a_patient_under_several_ids_is_one_unit():
    X, y, patients = visits(100, 6, 6, 0.02)
    admissions = 2 * patients + np.arange(len(y)) % 2
    assert adjusted_rand_score(patients, find_units(X, admissions, y=y)) > 0.95


def test_sites_that_lie_far_apart_are_no_copies():
    rng, sites = np.random.default_rng(0), np.arange(2000) % 20
    X = np.column_stack([rng.normal(size=(20, 60))[sites], rng.normal(size=(2000, 4))])
    assert count_evidence(find_units(X)) < 30
    assert count_evidence(find_units(X, sites=sites)) > 1900
