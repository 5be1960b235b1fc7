import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import (
    accuracy_score,
    brier_score_loss,
    log_loss,
    mean_absolute_error,
    recall_score,
    roc_auc_score,
    root_mean_squared_error,
)
from sklearn.pipeline import make_pipeline

from skunderspec.calibration import ModelAdapter
from skunderspec.inspection import explain_environments
from skunderspec.inspection._alignment import align_categories, align_ordered
from tests.inspection.hospitals import NUMBERS, SITES, model, patients, pipeline, risk


@pytest.mark.parametrize(
    ("metric", "score"),
    [
        ("brier", brier_score_loss),
        ("log_loss", log_loss),
        ("auc", roc_auc_score),
        ("accuracy", lambda y, p, **weights: accuracy_score(y, p > 0.5, **weights)),
        ("sensitivity", lambda y, p, **weights: recall_score(y, p >= 0.3, **weights)),
    ],
)
def test_the_gap_is_to_the_rows_of_the_other_sites(metric, score):
    X, y, sites = patients()
    p, weights = risk(X), np.random.default_rng(0).integers(3, size=len(y))
    table = explain_environments(
        "precomputed", p, y, groups=sites, metric=metric, threshold=0.3, sample_weight=weights
    ).table
    for site in SITES:
        here, there = (
            score(y[rows], p[rows], sample_weight=weights[rows])
            for rows in (sites == site, sites != site)
        )
        assert table.loc[site, "gap"] == pytest.approx(here - there)
    np.testing.assert_allclose(table["gap"], table["case_mix"] + table["relation"])


@pytest.mark.parametrize("distortion", [1, 3])
@pytest.mark.parametrize("metric", ["brier", "auc"])
def test_harder_cases_are_case_mix_even_if_the_model_is_miscalibrated(metric, distortion):
    rng, sites = np.random.default_rng(0), np.repeat([0, 1, 2], 10_000)
    log_odds = rng.normal(0, np.where(sites == 0, 0.7, 2.5))
    y, p = rng.logistic(size=len(sites)) < log_odds, 1 / (1 + np.exp(-distortion * log_odds))
    row = explain_environments("precomputed", p, y, groups=sites, metric=metric).table.loc[0]
    assert abs(row["gap"]) > 0.08
    assert abs(row["relation"]) < 0.012


@pytest.mark.parametrize("share", [0.3, 1])
def test_flipped_labels_are_the_relation_and_blame_no_column(share):
    X, y, sites = patients()
    flipped = (sites == "west") & (np.random.default_rng(0).uniform(size=len(y)) < share)
    result = explain_environments(model(), X, y ^ flipped, groups=sites)
    assert result.table.loc["west", "relation"] > 8 * abs(result.table.loc["west", "case_mix"])
    assert result.reasons.empty


@pytest.mark.parametrize(
    ("column", "spoil", "words"),
    [
        ("pressure", lambda x: np.nan, "pressure is missing in every row"),
        ("age", lambda x: x.where(x.index % 2 > 0), "age is missing in 50% of the rows"),
        ("lactate", lambda x: 9 * x, "times as large as elsewhere, as if in other units"),
        ("pressure", lambda x: x / 7.5, "times smaller than elsewhere, as if in other units"),
        ("age", lambda x: x + 70, "outside the other sites' range"),
        ("pressure", lambda x: 0, "pressure is 0 in every row"),
        ("pressure", lambda x: x.where(x.index % 10 > 0, -999), "is -999 in 10% of the rows"),
        ("ward", lambda x: x.str.upper(), "of the rows, against 0% elsewhere"),
        ("ward", lambda x: np.where(x == "medical", "surgical", "medical"), "codes were swapped"),
        ("pressure", lambda x: 240 - x, "as if its scale were reversed"),
    ],
)
def test_a_spoilt_column_is_named_first_and_only_there(column, spoil, words):
    X, y, sites = patients(4800 if "reversed" in words else 2400)
    X.loc[sites == "west", column] = spoil(X.loc[sites == "west", column])
    before = X.copy()
    result = explain_environments(model(), X, y, groups=sites)
    assert result.columns.stack().idxmax() == ("west", column)
    assert result.reasons[["column", "is_fault"]].to_dict("split", index=True) == {
        "index": ["west"],
        "columns": ["column", "is_fault"],
        "data": [[column, True]],
    }
    assert words in " ".join(repr(result).split())
    pd.testing.assert_frame_equal(X, before)


def wards(n_sites, shares, ages):
    """Wards with these shares and mean ages, and a model that reads them a little."""
    rng, n_rows = np.random.default_rng(0), 300 * n_sites
    ward = rng.choice(len(shares), n_rows, p=shares)
    X = pd.DataFrame({"ward": ward, "age": rng.normal(np.take(ages, ward), 10)})
    model = ModelAdapter(lambda X: 0.03 * X["age"] + 0.2 * X["ward"] - 2, output="logit")
    return model, X, rng.uniform(size=n_rows) < 0.5, np.arange(n_rows) // 300


@pytest.mark.parametrize(
    ("n_sites", "shares", "ages"),
    [(3, [0.25] * 4, [30, 45, 60, 75]), (6, [0.7, 0.2, 0.1], [60] * 3)],
    ids=["other columns", "shares"],
)
def test_swapped_codes_are_named_without_labels(n_sites, shares, ages):
    weak, X, y, sites = wards(n_sites, shares, ages)
    swapped = X.assign(ward=(X["ward"] + 1) % len(shares))
    X = X.where(pd.Series(sites != 1), swapped, axis=0)
    reasons = explain_environments(weak, X, y, groups=sites, X_new=swapped[:300]).reasons
    reasons = reasons[reasons["is_fault"]]
    assert reasons["column"].to_dict() == {1: "ward", "new": "ward"}
    assert reasons["description"].str.endswith("as if its codes were swapped").all()


def test_other_shares_are_no_swap_if_the_codes_keep_their_meaning():
    weak, X, y, sites = wards(6, [0.75, 0.25], [50, 65])
    new = wards(1, [0.25, 0.75], [50, 65])[1]
    reasons = explain_environments(weak, X, y, groups=sites, X_new=new).reasons
    assert "ward" in set(reasons["column"])
    assert not reasons["is_fault"].any()


def test_a_value_is_no_fault_because_the_other_sites_have_gaps():
    weak, X, y, sites = wards(3, [0.75, 0.25], [60, 60])
    X["ward"] = X["ward"].where((sites == 0) | (X.index % 100 == 0))
    filled = ModelAdapter(lambda X: weak.model(X.fillna(2)), output="logit")
    reasons = explain_environments(filled, X, y, groups=sites).reasons
    assert not reasons.loc[[0], "is_fault"].any()


def test_the_move_of_a_shifted_column_is_the_true_one_and_an_unread_column_has_none():
    X, y, sites = patients()
    west = X[sites == "west"]
    X.loc[sites == "west", ["age", "bed"]] += 10
    result = explain_environments(ModelAdapter(risk), X, y, groups=sites)
    true = np.mean(risk(west.assign(age=west["age"] + 10)) - risk(west))
    assert result.columns.loc["west", "age"] == pytest.approx(true, rel=0.12)
    assert not result.columns["bed"].any()
    assert not result.reasons["is_fault"].any()
    assert result.reasons.loc[["west"], "description"].item().startswith("age has a median of 7")


def test_a_new_site_shows_its_case_mix_and_columns_but_no_relation():
    X, y, sites = patients()
    new = patients(2000, seed=2)[0].assign(lactate=lambda X: X["lactate"] + 1, pressure=None)
    result = explain_environments(model(), X, y, groups=sites, X_new=new[new.columns[::-1]])
    p = model().predict_proba(new)[:, 1]
    row = result.table.loc["new"]
    assert row["others"] + row["case_mix"] == pytest.approx(np.mean(p * (1 - p)), abs=0.01)
    assert row[["value", "gap", "relation"]].isna().all()
    assert list(result.reasons.loc["new", "column"]) == ["pressure", "lactate"]
    alone = explain_environments(model(), X, y, groups=["new"] * len(y), X_new=new)
    assert list(alone.reasons.index) == ["new new"] * 2
    with pytest.raises(ValueError, match="X_new lacks the columns 'age'"):
        explain_environments(model(), X, y, groups=sites, X_new=new.drop(columns="age"))


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.set_axis([7] * len(X)),
        lambda X: X.astype("Float64"),
        pl.from_pandas,
        pa.Table.from_pandas,
        np.asarray,
        lambda X: X.to_numpy().tolist(),
    ],
)
def test_containers_give_the_same_numbers(convert):
    X, y, sites = patients(400)
    X = X[NUMBERS].mul(np.where(sites == "west", 1.5, 1), axis=0)
    function = ModelAdapter(lambda X: np.asarray(X, float) @ [0.05, 1, -0.04], output="logit")
    expected = explain_environments(function, X, y, groups=sites, X_new=X[:50] + 1)
    result = explain_environments(function, convert(X), y, groups=sites, X_new=convert(X[:50] + 1))
    np.testing.assert_allclose(result.table, expected.table)
    np.testing.assert_allclose(result.columns, expected.columns, atol=1e-12)


def test_categories_with_many_new_spellings_reach_lightgbm_as_they_are():
    rng, sites = np.random.default_rng(0), np.repeat([1, 2, 3], 500)
    codes = rng.integers(12, size=1500)
    y = rng.logistic(size=1500) < 2 * (codes % 2) - 1
    X = pd.DataFrame({"code": pd.Categorical(codes)})
    boosted = LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1).fit(X, y)
    X["code"] = pd.Categorical(codes + 100 * (sites == 3))
    reasons = explain_environments(boosted, X, y, groups=sites).reasons
    assert reasons["description"].to_dict() == {
        3: "code has values that no other site has, in every row"
    }


def test_texts_are_compared_but_never_quoted():
    rng, sites = np.random.default_rng(0), np.repeat(["a", "b", "c"], 300)
    y = rng.uniform(size=900) < np.where(sites == "c", 0.9, 0.3)
    texts = [f"Smith{row} is {'ill' if ill else 'well'}" for row, ill in enumerate(y)]
    words = make_pipeline(CountVectorizer(vocabulary=["ill", "well"]), LogisticRegression())
    result = explain_environments(words.fit(texts, y), texts, y, groups=sites, X_new=[""] * 50)
    assert result.columns["text"][:3].idxmax() == "c"
    assert "c: text reads differently" in repr(result)
    assert "new: text is missing in every row" in repr(result)
    assert "Smith" not in repr(result)
    counts = sparse.csr_array(words[0].transform(texts))
    encoded = explain_environments(words[-1], counts, y, groups=sites)
    np.testing.assert_allclose(encoded.table, result.table[:3])
    assert encoded.columns.shape == (3, 0)
    assert "sparse matrix" in repr(encoded)


def test_a_column_that_names_the_site_is_told_from_a_patients_id():
    X, y, sites = patients()
    X = X.assign(unit=sites, patient=np.arange(len(y)) // 40)
    y = y | (sites == "west") * (X["bed"] < 0.3)
    reader = pipeline(["ward", "unit", "patient"]).fit(X, y)
    result = explain_environments(reader, X, y, groups=sites, clusters=X["patient"])
    assert result.site_columns == ["unit"]
    assert "unit" not in list(result.reasons["column"])
    assert explain_environments(model(), X, y, groups=sites).site_columns == []


def test_a_few_patients_with_many_visits_show_no_shift():
    X, y, sites = patients(48)
    rows = np.arange(48).repeat(40)
    for clusters in (rows, None):
        result = explain_environments(
            model(), X.iloc[rows], y[rows], groups=sites[rows], clusters=clusters
        )
        assert result.reasons.empty


@pytest.mark.parametrize("cause", ["rows pass for copies", "predictions spread"])
def test_other_units_at_one_site_do_not_hide_a_code_at_another(cause):
    rng, patient = np.random.default_rng(0), np.arange(3000) // 5
    X = pd.DataFrame(
        {
            "age": rng.normal(62, 14, 600).round()[patient],
            "sex": rng.integers(2, size=600)[patient],
            "pulse": rng.normal(85, 12, 3000).round(),
            "creatinine": rng.lognormal(0, 0.3, 3000),
        }
    )
    sites, y = patient // 100, rng.normal(size=3000)
    X.loc[(sites == 5) & (X.index % 8 == 0), "pulse"] = -1
    X.loc[sites == 2, "creatinine"] *= 88
    line = LinearRegression().fit(
        X, X["pulse"] + X["creatinine"] * (100 if "spread" in cause else 0)
    )
    clusters = patient if "copies" in cause else None
    reasons = explain_environments(line, X, y, groups=sites, clusters=clusters).reasons
    assert "pulse is -1 in 12% of the rows" in " ".join(reasons.loc[[5], "description"])


def test_a_value_that_few_patients_hold_is_not_quoted():
    X, y, sites = patients(2400)
    patient = np.where(np.arange(2400) < 100, np.arange(2400) // 12, np.arange(2400))
    X.loc[:99, "pressure"] = -999
    reasons = explain_environments(model(), X, y, groups=sites, clusters=patient).reasons
    assert reasons.loc["east", "description"].startswith("pressure is one value in 17% of the rows")


def test_a_numeric_target():
    rng, sites = np.random.default_rng(0), np.repeat(["large", "noisy", *"abcdef"], 1500)
    X = rng.uniform(np.where(sites == "large", 3, 0), 4)[:, None]
    y = X[:, 0] * (1 + np.where(sites == "noisy", 0.4, 0.2) * rng.normal(size=len(X)))
    line, is_noisy = LinearRegression().fit(X, y), sites == "noisy"
    for metric, score in (("brier", root_mean_squared_error), ("mae", mean_absolute_error)):
        result = explain_environments(FrozenEstimator(line), X, y, groups=sites, metric=metric)
        table, predicted = result.table, line.predict(X)
        assert table.loc["noisy", "value"] == pytest.approx(score(y[is_noisy], predicted[is_noisy]))
        assert table.loc["noisy", "relation"] > 4 * abs(table.loc["noisy", "case_mix"])
        assert table.loc["large", "case_mix"] > 2 * abs(table.loc["large", "relation"])
    given = explain_environments("precomputed", predicted, y, groups=sites, metric="mae")
    pd.testing.assert_frame_equal(given.table, table)


def test_several_classes_and_a_positive_one():
    X, y, sites = patients(800)
    y = np.where(X["lactate"] > 3, "septic", np.where(y, "ill", "well"))
    fitted = pipeline().fit(X, y)
    p, west = fitted.predict_proba(X), sites == "west"
    table = explain_environments(fitted, X, y, groups=sites).table
    errors = ((p - (y[:, None] == fitted.classes_)) ** 2).sum(axis=1)
    assert table.loc["west", "value"] == pytest.approx(errors[west].mean())
    for source, rows in ((fitted, X), ("precomputed", p), ("precomputed", p[:, 0])):
        table = explain_environments(source, rows, y, groups=sites, pos_label="ill").table
        assert table.loc["west", "value"] == pytest.approx(
            ((p[:, 0] - (y == "ill")) ** 2)[west].mean()
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"estimator": LogisticRegression()}, "needs a trained model"),
        ({"estimator": risk}, "ModelAdapter"),
        ({"estimator": None}, "'precomputed'"),
        ({"groups": None}, "groups must give the site"),
        ({"groups": ["a"] * 40}, "only one site, 'a'"),
        ({"metric": "rmse"}, "metric must be 'brier'"),
        ({"metric": "ppv"}, "needs a threshold"),
        ({"pos_label": "ill"}, "pos_label must be one of"),
        ({"y": [2] * 40}, "labels that the model does not know"),
    ],
)
def test_refusals(change, message):
    X, y, sites = patients(40)
    with pytest.raises((ValueError, TypeError), match=message):
        explain_environments(**{"estimator": model(), "X": X, "y": y, "groups": sites} | change)


CODES = st.lists(st.integers(-1, 6), min_size=1, max_size=40).map(np.array)


@given(CODES, CODES)
def test_alignments_give_the_reference_its_shares_and_change_no_more_than_they_must(site, others):
    rng, size = np.random.default_rng(0), len(site)
    shares = np.bincount(others + 1, minlength=8) / len(others)
    aligned = others[align_categories(site, others, rng)]
    counts, own = (np.bincount(each + 1, minlength=8) for each in (aligned, site))
    np.testing.assert_allclose(counts, size * shares, atol=1.001)
    assert np.count_nonzero(aligned != site) == np.abs(counts - own).sum() / 2

    aligned = others[align_ordered(site, others, rng)]
    assert abs(np.count_nonzero(aligned < 0) - size * shares[0]) <= 0.5001
    kept = (site >= 0) & (aligned >= 0)
    assert not (
        np.sign(site[kept] - site[kept, None]) * (aligned[kept] - aligned[kept, None]) < 0
    ).any()
    np.testing.assert_array_equal(site[align_ordered(site, site, rng)], site)


def test_a_small_site_far_from_the_rest_is_not_taken_for_one_patient():
    X, y, _ = patients(1200)
    sites = np.arange(1200) // 100
    X.loc[sites == 3, NUMBERS] = X[NUMBERS] / 1000
    reasons = explain_environments(model(), X.drop(columns="bed"), y, groups=sites).reasons
    assert set(reasons.loc[3, "column"]) == set(NUMBERS)
