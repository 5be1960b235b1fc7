import base64
import pickle
import re
import sys
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pytest
import skops.io
from scipy.special import expit, logit
from sklearn.linear_model import LinearRegression, LogisticRegression

from skunderspec.calibration import ModelAdapter
from skunderspec.datasets import make_two_bit
from skunderspec.inspection import audit
from skunderspec.metrics import environment_forecast
from skunderspec.thresholds import robust_threshold
from tests.inspection.hospitals import NUMBERS, model, patients, pipeline, risk

MARKUP = "<script>alert(1)</script> $x^$ {{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module", autouse=True)
def _few_resamples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("skunderspec.inspection._audit._RESAMPLED_ROWS", 0)
        yield


@pytest.fixture(scope="module")
def spoilt():
    X, y, sites = patients()
    X.loc[sites == "west", "lactate"] *= 3
    X["name"] = [f"Patient Smith{row}" for row in range(len(y))]
    new = X[:300].assign(age=X["age"] + 15)
    sites = np.where(sites == "west", MARKUP, sites)
    before = pickle.dumps(model())
    result = audit(model(), X, y, groups=sites, X_new=new, threshold=0.2)
    assert pickle.dumps(model()) == before
    return result, X, y, sites, new


def test_problems_come_first_and_say_where_and_why(spoilt):
    result = spoilt[0]
    (bad_site,) = result.problems
    assert result.findings[0] == bad_site
    assert "There, age has a median of 7" in " ".join(result.findings)
    assert f"1 of the 4 sites. At {MARKUP} it overstates the risk" in bad_site
    assert "as if in other units" in bad_site
    assert result.bad_sites == [MARKUP]
    assert result.not_computed == {}
    assert result.explanation.table.loc["east", "gap"] == pytest.approx(0, abs=0.02)
    lines = repr(result).splitlines()
    assert len(lines) <= 20
    assert max(map(len, lines)) <= 100


def test_the_forecast_and_the_threshold_are_those_of_their_own_functions(spoilt):
    result, X, y, sites, new = spoilt
    p, p_new = (model().predict_proba(each)[:, 1] for each in (X, new))
    forecast = environment_forecast(y, p, groups=sites, y_prob_new=p_new, threshold=0.2)
    np.testing.assert_allclose(result.summary.forecast["new_low"], forecast["new_low"])
    chosen = robust_threshold(y, p, groups=sites, y_score_new=p_new, confidence=0.8)
    assert result.threshold.threshold == pytest.approx(chosen.threshold)
    assert "A confidence of 90% would take 9 sites" in " ".join(result.findings)


def test_the_page_stands_alone_and_users_text_stays_text(spoilt, tmp_path):
    result, path = spoilt[0], tmp_path / "audit.html"
    assert result.to_html(path, title="Sepsis <b>é") is None
    html = path.read_text(encoding="utf-8")
    page = Page(html)
    assert MARKUP in page.text
    assert "Sepsis <b>é" in page.text
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    assert not re.search(r"url\(|@import|https?:", html)
    images = [attributes["src"].split(";base64,") for tag, attributes in page.tags if tag == "img"]
    assert [kind for kind, _ in images] == ["data:image/svg+xml"] * 3
    for _, image in images:
        assert b"&lt;script&gt;alert(1)&lt;/script&gt; $x^$" in base64.b64decode(image)
    assert next(attributes for tag, attributes in page.tags if tag == "tr" and attributes) == {
        "class": "ska-bad"
    }
    assert page.text.index("Findings") < page.text.index(f"▲\xa0{MARKUP}") < page.text.index("east")
    assert "Smith" not in html
    assert b"Smith" not in pickle.dumps(result)
    assert not plt.get_fignums()


def test_without_matplotlib_the_rest_appears_and_its_styles_stay_inside(spoilt, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    html = spoilt[0]._repr_html_()
    assert "Not drawn. Plotting needs matplotlib" in html
    assert MARKUP in Page(html).text
    assert "$x" not in html
    style = re.sub(
        r"/\*.*?\*/|@media print \{", "", re.search("<style>(.*)</style>", html, re.S)[1]
    )
    selectors = [each for rule in re.findall(r"([^{}]+)\{", style) for each in rule.split(",")]
    assert all(selector.strip().startswith(".skunderspec-audit") for selector in selectors)

    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert spoilt[0]._repr_html_() is None
    with pytest.raises(ImportError, match=r"skunderspec\[plot\]"):
        spoilt[0].to_html()


def test_it_is_saved(spoilt):
    result = spoilt[0]
    file = skops.io.dumps(result)
    for loaded in (
        pickle.loads(pickle.dumps(result)),
        skops.io.loads(file, trusted=skops.io.get_untrusted_types(data=file)),
    ):
        assert (repr(loaded), repr(loaded.explanation)) == (repr(result), repr(result.explanation))


@pytest.mark.parametrize(("n_sites", "visits"), [(6, 1), (4, 20)])
def test_identical_sites_have_no_problem(n_sites, visits):
    X, y, _ = patients(1200 // visits, seed=n_sites)
    rows = np.arange(len(y)).repeat(visits)
    result = audit(
        model(), X.iloc[rows], y[rows], groups=np.arange(1200) * n_sites // 1200, shortcuts=False
    )
    assert result.problems == []
    assert f"None of the {n_sites} sites" in " ".join(result.findings)


def test_a_fault_that_all_sites_share_is_one_of_calibration_and_marks_no_site(capsys):
    X, y, sites = patients()
    labels = np.where(y, "disease", "healthy")
    p = expit(logit(risk(X)) + 1.2)
    result = audit("precomputed", p, labels, groups=sites, pos_label="disease", verbose=True)
    assert [problem[:21] for problem in result.problems] == ["Recalibrate the model"]
    assert result.summary.report["n_events"].sum() == y.sum()
    assert set(result.not_computed) == {"Columns", "Shortcuts"}
    assert "Recalibration" in capsys.readouterr().err


def test_harder_cases_are_told_from_a_changed_relation_and_ordered():
    rng, sites = np.random.default_rng(0), np.repeat(list("ABCDE"), 1000)
    log_odds = rng.normal(0, np.where(sites == "B", 1.1, 2))
    y = rng.logistic(size=5000) < log_odds * np.where(sites == "D", -1, 1)
    result = audit("precomputed", expit(log_odds), y, groups=sites)
    assert result.bad_sites == ["D", "B"]
    assert re.search(r"At D .*changed relation.*At B .*case mix", result.findings[0])


def test_a_shortcut_is_found_in_a_function_that_cannot_be_trained():
    data = make_two_bit(2000, random_state=0)
    function = ModelAdapter(LogisticRegression().fit(data.X, data.y).predict_proba)
    result = audit(function, data.X, data.y, groups=data.groups)
    assert re.search("a shortcut: .*x1.* 100% where it agrees .* 0% where", result.problems[-1])
    assert "takes 3 sites" in result.not_computed["Forecast"]


def test_a_new_site_that_the_model_refuses_leaves_the_rest_and_its_cells_out_of_the_page():
    X, y, sites = patients(800)
    X["unit"], y = sites, y | (sites == "west") * (X["bed"] < 0.3)
    strict = pipeline(["ward", "unit"], handle_unknown="error").fit(X, y)
    with pytest.warns(UserWarning, match="Smith"):
        result = audit(strict, X, y, groups=sites, X_new=X.assign(unit="Smith"), shortcuts=False)
    assert result.problems[0].startswith("The new site's rows could not be scored")
    assert "The model reads unit, which names the site" in " ".join(result.problems)
    assert "Smith" not in repr(result) + repr(result.not_computed)
    assert result.summary.forecast is not None


def test_the_scores_of_a_faulty_new_site_give_no_forecast_and_no_threshold():
    X, y, sites = patients(800)
    new = X[:200].assign(lactate=9 * X["lactate"])
    result = audit(model(), X, y, groups=sites, X_new=new, shortcuts=False)
    assert re.search("Check the new site's .* other units.* do not hold", result.problems[0])
    assert "implied" not in result.summary.forecast
    assert result.threshold.promise.endswith("at a new site")


def test_the_common_class_is_not_taken_for_the_event():
    X, y, sites = patients(200)
    labels = np.where(y, "sepsis", "well")
    with pytest.raises(ValueError, match="pos_label='sepsis'"):
        audit(pipeline().fit(X, labels), X, labels, groups=sites)


def test_a_few_sites_that_are_all_overconfident_call_for_recalibration():
    rng, sites = np.random.default_rng(0), np.arange(900) % 3
    log_odds = rng.normal(0, 3, 900)
    y = rng.logistic(size=900) < log_odds * np.array([0.1, 0.6, 0.7])[sites]
    result = audit("precomputed", expit(log_odds), y, groups=sites)
    assert re.search("Recalibrate the model.* too extreme", " ".join(result.problems))


def test_the_threshold_is_rounded_so_that_tied_scores_keep_its_promise():
    y, sites = np.tile([1, 1, 0, 0], 90), np.arange(360) // 40
    result = audit("precomputed", np.tile([2 / 3, 2 / 3, 0.6666, 0.1], 90), y, groups=sites)
    shown = re.search(r"A threshold of ([\d.]+)", repr(result))[1]
    assert result.threshold.threshold - 0.001 < float(shown) <= result.threshold.threshold


def test_a_numeric_target(monkeypatch):
    X, _, sites = patients(1200)
    X = X[NUMBERS]
    y = X @ [0.1, 1, 0] + np.random.default_rng(0).normal(size=1200)
    result = audit(LinearRegression().fit(X, y), X, y + 2 * (sites == "south"), groups=sites)
    assert result.bad_sites == ["south"]
    assert re.search(r"predicts (1\.9|2\.[01]) too low", result.findings[0])
    assert "expect an RMSE of" in result.findings[1]
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    assert "The RMSE measures the error" in result.to_html()


def test_several_classes_one_site_and_sites_without_events():
    X, y, sites = patients(800)
    kinds = np.where(X["lactate"] > 3, 2, y)
    result = audit(pipeline().fit(X, kinds), X, kinds, groups=sites, shortcuts=False)
    assert set(result.not_computed) == {"Threshold", "Shortcuts"}
    assert "expect an accuracy of" in repr(result)

    result = audit("precomputed", risk(X) / 2, y, groups=["only"] * 800)
    assert re.search(r"Recalibrate .* (1\.[89]|2\.[012]) events for each", result.problems[0])
    assert {"Forecast", "Reasons", "Recalibration"} <= set(result.not_computed)
    assert result.threshold.n_environments == 0

    result = audit("precomputed", risk(X), y * (sites != "east"), groups=sites)
    assert result.bad_sites == ["east"]
    assert "predicts events, and none occurred" in result.findings[0]
    assert result.threshold.n_environments == 3
    assert any("'east'" in caution for caution in result.cautions)
