import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from skunderspec.datasets import make_two_bit
from skunderspec.shortcuts import find_shortcuts
from tests.shortcuts.data import embedding, hospital, noisy_labels

SITES, ONE_SITE, HOSPITAL = embedding([[0.98], [0.8]]), embedding(0.9, 800), hospital()


def find(data, **options):
    inputs = {"X": data.X, "y": data.y, "groups": data.groups, "random_state": 0}
    if len(np.unique(data.groups)) == 1:
        del inputs["groups"]
    return find_shortcuts(**inputs | options)


def shortcuts(report):
    return report.table.query("verdict == 'shortcut'")["name"].tolist()


def match(values, truth):
    return np.mean(values == truth)


@pytest.fixture(scope="module")
def ward():
    return find(HOSPITAL)


def test_the_table_of_two_bits_holds_their_known_accuracies():
    """The plain model follows the second bit, and without it the first is right in 75%."""
    table = find(make_two_bit(3000, random_state=0)).table
    assert table[["name", "verdict"]].values.tolist() == [["x1", "shortcut"], ["x0", "harmless"]]
    measures = ["agreement", "accuracy_holds", "accuracy_fails", "gain"]
    assert_allclose(table[measures], [[0.85, 1, 0, 0.25], [0.75, 0.85, 0.85, 0]], atol=0.03)


@pytest.mark.parametrize(
    "settings", [{}, {"n_classes": 4}, {"prevalence": [0.92, 0.08], "n_rows": 3000}], ids=str
)
def test_one_site_shows_a_hidden_cue_but_not_that_it_is_a_shortcut(settings):
    data, new = embedding(0.9, **settings), embedding(None, **settings, seed=1)
    report = find(data)
    assert report.table.loc[0, ["kind", "verdict"]].tolist() == ["hidden", "suspect"]
    assert not shortcuts(report)
    assert match(report.values[:, 0], data.cues[:, 0]) > 0.98
    assert match(report.transform(new.X)[:, 0], new.cues[:, 0]) > 0.95
    assert "Pass groups or X_unlabeled" in str(report)


def test_a_class_of_one_row_does_not_hide_the_shortcut():
    report = find(SITES, y=np.r_[1, 2 * SITES.y[1:]], max_cues=1)
    assert len(shortcuts(report)) == 1
    assert report.cells(0)["accuracy"].notna().tolist() == [True, True, False, False, True, True]
    assert report.weights(0).all()


def test_sites_show_each_of_two_shortcuts_and_no_stable_cue():
    both, one = (embedding([[0.99, 0.95], [0.85, last]], 1200) for last in (0.65, 0.95))
    report = find(both)
    assert len(shortcuts(report)) == 2
    found = report.values[:, :2]
    assert max(match(found, both.cues), match(found[:, ::-1], both.cues)) > 0.98
    assert len(shortcuts(find(one))) == 1


@pytest.mark.parametrize("n_classes", [2, 3])
def test_unstable_categories_are_named_and_not_blended(n_classes):
    """Most values of the scanner say nothing of the label."""
    rng = np.random.default_rng(0)
    y, groups = rng.integers(n_classes, size=3000), rng.integers(4, size=3000)

    def column(agreements, n_values):
        is_tied = rng.random(3000) < np.take(agreements, groups)
        return np.where(is_tied, y, rng.integers(n_values, size=3000)).astype(str)

    X = pd.DataFrame({"pulse": rng.normal(y), "age": rng.normal(y == 1)})
    X = X.assign(scanner=column([0.9, 0.7, 0.5, 0.3], 8), ward=column([0.3, 0.9, 0.5, 0.8], 3))
    report = find_shortcuts(X, y, groups=groups, random_state=0)
    assert sorted(shortcuts(report)) == ["scanner", "ward"]


@pytest.mark.parametrize("seed", range(3))
def test_a_test_that_is_ordered_for_a_rare_disease_is_a_shortcut(seed):
    rng = np.random.default_rng(seed)
    age, groups = rng.normal(size=8000), rng.integers(3, size=8000)
    y = rng.logistic(size=8000) < age - 4
    rates = np.array([[0.2, 0.95], [0.4, 0.8], [0.6, 0.6]])[groups, 1 * y]
    X = pd.DataFrame({"age": age, "ordered": rng.random(8000) < rates, "site": groups.astype(str)})
    assert shortcuts(find_shortcuts(X, y, groups=groups, random_state=0)) == ["ordered"]


@pytest.mark.parametrize("seed", range(3))
def test_a_cue_comes_first_though_it_fails_too_seldom_to_measure_a_gain(seed):
    data = embedding(0.96, 300, n_classes=4, seed=seed)
    report = find(data)
    assert report.table["verdict"][0] == "suspect"
    assert match(report.values[:, 0], data.cues[:, 0]) > 0.95
    assert "-0.00" not in str(report)


@pytest.mark.parametrize(
    ("target", "left"),
    [
        ({"agreements": None}, 0),
        ({"agreements": 0.1}, -1),
        ({"agreements": 0.9}, 1),
        ({"agreements": 0.9, "prevalence": [0.85, 0.15]}, 1),
    ],
    ids=["balanced", "reversed", "the same", "another prevalence"],
)
def test_unlabeled_rows_show_how_much_of_the_tie_is_left(target, left):
    report = find(ONE_SITE, X_unlabeled=(embedding(**target, n_rows=1500, seed=1).X,))
    assert report.table["left_in_target"][0] == pytest.approx(left, abs=0.3)
    assert len(shortcuts(report)) == (left < 1)


def test_columns_that_do_not_vary_in_the_unlabeled_rows_hide_nothing():
    def rows(agreements, seed):
        rng, sites = np.random.default_rng(seed), np.arange(2000) % len(agreements)
        y = rng.random(2000) < 0.15
        X = {
            "flag": 1.0 * (y == (rng.random(2000) < np.array(agreements)[sites])),
            "pulse": rng.normal(y),
            "age": rng.normal(y),
            "site": [f"{seed}-{site}" for site in sites],
        }
        return pd.DataFrame(X), y

    (X, y), (new, _) = rows([0.98, 0.95, 0.85, 0.7], 0), rows([0.5], 1)
    report = find_shortcuts(X, y, X_unlabeled=new.assign(age=np.nan), random_state=0)
    left = report.table.set_index("name")["left_in_target"]
    assert shortcuts(report) == ["flag"]
    assert left["flag"] == pytest.approx(0, abs=0.4)
    assert np.isnan(left["age"])


@pytest.mark.parametrize("seed", range(4))
def test_a_full_reversal_shows_though_few_rows_fail(seed):
    data, target = embedding(0.97, 500, seed=seed), embedding(0, 400, seed=9)
    assert "it is reversed" in " ".join(str(find(data, X_unlabeled=target.X)).split())


def test_cues_that_never_fail_are_suspects_if_they_come_apart_in_unlabeled_rows():
    data, target = embedding([[1, 1]], 300), embedding([[None, None]], 400, seed=1)
    report = find(data, X_unlabeled=target.X, max_cues=2)
    assert report.table[["agreement", "verdict"]].values.tolist() == [[1, "suspect"]] * 2
    found = report.transform(target.X)
    assert max(match(found, target.cues), match(found[:, ::-1], target.cues)) > 0.95


@pytest.mark.parametrize(("gain", "offset"), [(1, 0.7), (0.6, 0), (1, 30), (100, 0)])
def test_drift_in_unlabeled_rows_shows_no_shortcut(gain, offset):
    drifted = gain * embedding(0.9, seed=1).X + offset * np.random.default_rng(0).normal(size=24)
    assert not shortcuts(find(ONE_SITE, X_unlabeled=drifted))


@pytest.mark.parametrize(
    ("rates", "n_rows", "coef"),
    [((0, 0.03, 0.06), 8000, (3, -2)), ((0, 0.1, 0.2), 3000, (3, -2)), ((0, 0.3), 2000, (8, -1))],
)
def test_label_noise_that_differs_by_site_is_no_shortcut(rates, n_rows, coef):
    for seed in range(2):
        assert not shortcuts(find(noisy_labels(rates, n_rows, coef, seed)))


@pytest.mark.parametrize("is_told", [False, True])
def test_a_patients_visits_count_once(is_told):
    for seed in range(3):
        patients, visits = embedding([[0.85]] * 3, 30, seed=seed), np.repeat(np.arange(90), 15)
        noise = np.random.default_rng(seed).normal(0, 0.7 if is_told else 0.1, (len(visits), 24))
        report = find_shortcuts(
            patients.X[visits] + noise,
            patients.y[visits],
            groups=patients.groups[visits],
            clusters=visits if is_told else None,
            random_state=0,
        )
        assert report.table["p_value"].min() > 0.002  # 15 times the rows would give 1e-10


def test_a_raw_frame_is_answered_in_its_own_terms(ward):
    assert shortcuts(ward) == ["lactate"]
    assert ward.levels("lactate") == ["lactate is given", "lactate is missing"]
    assert_array_equal(ward.values[:, 0], ~HOSPITAL.ordered)
    assert_array_equal(ward.transform(HOSPITAL.X.iloc[:, ::-1]), ward.values)
    assert "Shortcut: lactate is missing. It agrees with the label in 9" in str(ward)
    assert ward.levels("pulse")[1].startswith("pulse is above 8")


def test_the_reports_counts_are_those_of_the_rows(ward):
    holds = pd.Series(HOSPITAL.ordered == (HOSPITAL.y == "sick"))
    assert_array_equal(ward.holds[:, 0], holds)
    assert ward.table["agreement"][0] == pytest.approx(holds.mean())
    assert_allclose(ward.by_environment(0)["agreement"], holds.groupby(HOSPITAL.groups).mean())
    assert_array_equal(ward.cells(0)["rows"].unstack(), pd.crosstab(HOSPITAL.y, ~HOSPITAL.ordered))
    assert ward.checks(0)["outcome"].tolist() == ["passed"] * 9 + ["not reached"] * 2


def test_the_weights_remove_a_cue_within_each_site(ward):
    weights = pd.Series(ward.weights("lactate"))
    cells = weights.groupby([HOSPITAL.groups, HOSPITAL.y, HOSPITAL.ordered]).sum()
    for site in "North", "South":
        (a, b), (c, d) = cells[site].unstack().to_numpy()
        assert abs(np.log(a * d / b / c)) < 1  # from 5.6 at North
    sick = HOSPITAL.y == "sick"
    assert np.average(sick, weights=weights) == pytest.approx(sick.mean())


def test_top_rows_are_the_clearest(ward):
    pulse = HOSPITAL.X["pulse"]
    assert_array_equal(pulse[ward.top_rows("pulse", 5)], pulse.nlargest(5))
    assert_array_equal(pulse[ward.top_rows("pulse", 5, value=0)], pulse.nsmallest(5))
    rows = ward.top_rows("lactate", 7, label="sick", holds=False)
    assert HOSPITAL.y[rows].tolist() == ["sick"] * 7
    assert not HOSPITAL.ordered[rows].any()
    with pytest.raises(ValueError, match=r"no cue 'age'.*'lactate'"):
        ward.top_rows("age")


def test_a_report_survives_pickling(ward):
    loaded = pickle.loads(pickle.dumps(ward))
    assert_frame_equal(loaded.table, ward.table)
    assert_array_equal(loaded.transform(HOSPITAL.X), ward.values)


def test_a_category_is_one_cue_with_all_its_values():
    data = embedding([[0.98], [0.8]], n_classes=3)
    core = np.random.default_rng(0).normal(size=(len(data.y), 3)) + 1.5 * np.eye(3)[data.y]
    report = find(data, X=pd.DataFrame(core).assign(scanner=np.array([*"ABC"])[data.cues[:, 0]]))
    assert shortcuts(report) == ["scanner"]
    shown = np.array(report.levels("scanner"))[report.values[:, 0]]
    assert shown.tolist() == [f"scanner is '{'ABC'[cue]}'" for cue in data.cues[:, 0]]


@pytest.mark.parametrize("container", ["texts", "sparse", "dicts"])
def test_a_word_is_named(container):
    rng = np.random.default_rng(0)
    flags = np.column_stack([rng.random((1200, 6)) < 0.3 + 0.4 * SITES.y[:, None], SITES.cues])
    words = ["good", "fine", "nice", "great", "loved", "best", "novel"]
    rows = [[word for word, has in zip(words, row, strict=True) if has] for row in flags]
    options = {
        "texts": {"X": [f"review {at}: {' '.join(row)}" for at, row in enumerate(rows)]},
        "sparse": {"X": sparse.csr_array(flags), "feature_names": words},
        "dicts": {
            "X": [dict.fromkeys(row, 1) for row in rows],
            "estimator": make_pipeline(DictVectorizer(), RidgeClassifier()),
        },
    }[container]
    report = find(SITES, **options, max_cues=2)
    assert shortcuts(report) == ["novel"]
    assert_array_equal(report.transform(options["X"])[:, 0], SITES.cues[:, 0])


def test_a_column_that_gives_the_label_away_is_suspect_only_if_the_model_reads_it():
    X = HOSPITAL.X.assign(discharge=HOSPITAL.y)
    report = find(HOSPITAL, X=X, groups=None)
    assert report.table.loc[0, ["name", "agreement", "verdict"]].tolist() == [
        "discharge",
        1,
        "suspect",
    ]
    assert "hardly ever fails" in str(report)
    pulse = make_pipeline(make_column_transformer(("passthrough", ["pulse"])), GaussianNB())
    verdicts = find(HOSPITAL, X=X, estimator=pulse).table.set_index("name")["verdict"]
    assert verdicts[["discharge", "lactate"]].tolist() == ["harmless", "harmless"]


def test_a_model_that_takes_no_weights_is_measured_on_fewer_rows():
    table = find(SITES, estimator=KNeighborsClassifier(), max_cues=1).table
    assert table["verdict"].tolist() == ["shortcut"]
    assert table["gain"][0] > 0.1


def test_a_pipelines_selection_never_sees_the_held_out_rows():
    """Selected on all rows, 20 of 1,000 columns of noise would get about 80% right."""
    rng = np.random.default_rng(0)
    X, y, coin = rng.normal(size=(120, 1000)), np.arange(120) % 2, rng.integers(2, size=120)
    model = make_pipeline(SelectKBest(k=20), GaussianNB())
    report = find_shortcuts(X, y, estimator=model, attributes=coin, max_cues=1, random_state=0)
    assert report.cells("attribute")["accuracy"].mean() < 0.62


@pytest.mark.parametrize("n_known", [40, 800])
def test_attributes_are_judged_in_the_same_table(n_known):
    style = pd.Series(np.array(["photo", "sketch"])[ONE_SITE.cues[:, 0]])
    coin = pd.Series(np.random.default_rng(1).integers(2, size=800))
    known = pd.DataFrame({"style": style, "coin": coin}).iloc[:n_known].reindex(range(800))
    report = find(ONE_SITE, attributes=known)
    table = report.table.set_index("name")
    assert table.index[0] == "style"
    assert table["verdict"][["style", "coin"]].tolist() == ["suspect", "harmless"]
    assert match(report.values[:, 0], ONE_SITE.cues[:, 0]) > 0.98
    assert_array_equal(report.values[:, table.index.get_loc("coin")], known["coin"].fillna(-1))


def test_the_scale_of_the_weights_changes_nothing_and_zero_is_removal():
    weights = np.arange(1200) % 4
    tables = [find(SITES, sample_weight=weights * scale).table for scale in (1e-4, 1e3)]
    kept = weights > 0
    rest = {key: SITES[key][kept] for key in ("X", "y", "groups")}
    for table in tables:
        assert_frame_equal(table, find(SITES, **rest, sample_weight=weights[kept]).table, atol=1e-4)


def test_a_sample_finds_what_all_rows_show_even_if_the_labels_alternate():
    data = embedding([[0.98], [0.8]], 3000)
    order = np.argsort(pd.Series(data.y).groupby(data.y).cumcount(), kind="stable")
    report = find_shortcuts(
        data.X[order], data.y[order], groups=data.groups[order], max_samples=1000, random_state=0
    )
    assert len(shortcuts(report)) == 1
    assert match(report.values[:, 0], data.cues[order, 0]) > 0.98


def test_wide_rows_are_searched_on_their_main_axes():
    data = embedding(0.85, 200)
    report = find(data, X=data.X @ np.random.default_rng(0).normal(size=(24, 1100)), max_cues=1)
    assert match(report.values[:, 0], data.cues[:, 0]) > 0.97


@pytest.mark.parametrize("X", [np.ones((50, 3)), np.random.default_rng(0).normal(size=(50, 3))])
def test_rows_that_tell_nothing_give_an_empty_report(X):
    report = find_shortcuts(X, np.arange(50) % 2, random_state=0)
    assert report.table.empty
    assert report.values.shape == report.transform(X).shape == (50, 0)
    assert str(report).startswith("Found no cue")


def test_progress_is_shown_only_if_asked_for(capsys):
    find(ONE_SITE, max_cues=1)
    assert not capsys.readouterr().err
    find(ONE_SITE, max_cues=1, verbose=True)
    assert "steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": LinearRegression()}, "an unfitted classifier"),
        ({"estimator": FrozenEstimator(LogisticRegression().fit([[0], [1]], [0, 1]))}, "frozen"),
        ({"y": np.arange(800) % 201}, "201 classes"),
        ({"X": np.broadcast_to(0.0, (800, 400_000))}, "400,000 columns"),
        ({"X": [f"image{at}.png" for at in range(800)]}, "a Pipeline whose first steps"),
        ({"X_unlabeled": np.ones((50, 3))}, "X_unlabeled has 3 features"),
        ({"attributes": [0, 1]}, "one value per row"),
        ({"attributes": [None] * 800}, "0 distinct known values"),
        ({"attributes": np.arange(800).astype(str)}, "pass them as clusters"),
        ({"clusters": [0, 1]}, "clusters has shape"),
        ({"feature_names": ["a"]}, "1 names"),
        ({"max_cues": 0}, "max_cues must be"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        find(ONE_SITE, **options)


def test_the_cue_of_blond_hair_is_sex(real_data):
    faces = np.load(real_data / "shortcuts" / "celeba_dinov2.npz")
    train = faces["split"] == "train"
    report = find_shortcuts(faces["X"][train], faces["y"][train], random_state=0)
    assert report.table["verdict"][0] == "suspect"
    assert abs(np.corrcoef(report.values[:, 0], faces["attribute"][train])[0, 1]) > 0.9
