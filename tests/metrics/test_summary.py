import csv
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from skunderspec.metrics import (
    EnvironmentSummary,
    environment_forecast,
    environment_report,
    environment_summary,
)

RNG = np.random.default_rng(0)
P = RNG.uniform(size=1200)
Y, SITES = RNG.random(1200) < P, np.arange(1200) % 4
summarize = partial(environment_summary, Y, P, n_resamples=20, random_state=0)


def test_the_cells_are_those_of_the_report_and_the_forecast(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    summary = summarize(groups=SITES, threshold=0.3, confidence_level=0.9)
    options = {"groups": SITES, "threshold": 0.3, "confidence_level": 0.9}
    site = environment_report(Y, P, n_resamples=20, random_state=0, **options).loc[2]
    pooled = environment_forecast(Y, P, **options).loc["ppv"]
    assert summary.to_frame()["PPV"].tolist()[2::2] == [
        "{ppv:.2f} [{ppv_low:.2f}, {ppv_high:.2f}]".format(**site),
        "{estimate:.2f} [{low:.2f}, {high:.2f}]".format(**pooled),
    ]
    text = str(summary)
    assert "[{new_low:.2f}, {new_high:.2f}]".format(**pooled) in text
    assert all(cell in text for cell in summary.to_frame().stack())
    assert max(map(len, text.splitlines())) <= 80


def test_names_stay_text():
    names = ["<script>alert(1)</script>", "$5 to $10 & up", "two\nlines \x1b[31m", "long " * 30]
    summary = summarize(groups=np.array(names)[SITES])
    names[2] = r"two\nlines \x1b[31m"
    assert all(name in repr(summary) for name in names)
    page = ElementTree.fromstring(summary._repr_html_())
    assert {name.strip() for name in names} <= {"".join(th.itertext()) for th in page.iter("th")}
    assert not any(text.count("$") > 1 for text in page.itertext())


def test_no_exported_cell_is_a_formula():
    names = np.array(["=1+1", "+cmd|x", " @SUM(A1)", "-2"])
    y = pd.Series(np.where(Y, "=yes", "=no"))
    summary = environment_summary(
        y, P**0.5, groups=names[SITES], measures="intercept", n_resamples=20
    )
    cells = [cell for row in csv.reader(summary.to_frame().to_csv().splitlines()) for cell in row]
    assert [cell for cell in cells if cell.startswith(tuple("=+-@"))] == ["-2"]
    assert {"'=1+1", "'+cmd|x", "' @SUM(A1)"} <= set(cells)
    assert "\n=1+1 " in repr(summary)


def test_small_values_get_more_digits_and_unknown_ones_a_word():
    report = pd.DataFrame({"n_samples": [12000, 1], "n_events": [12, 0], "auc": [0.8, np.nan]})
    report = report.assign(brier=0.00104, brier_low=[0.0006, np.nan], brier_high=[0.0015, np.nan])
    assert EnvironmentSummary(report, measures=["auc", "brier"]).to_frame().to_numpy().tolist() == [
        ["12,000", "12", "0.80", "0.0010 [0.0006, 0.0015]"],
        ["1", "0", "undefined", "0.0010"],
    ]


def test_many_sites_are_cut_short_but_not_the_forecast():
    summary = summarize(groups=SITES, measures="auc")
    summary.report = pd.concat([summary.report] * 30)
    lines = repr(summary).splitlines()
    assert lines[-4] == "and 20 more"
    assert lines[-1].startswith("Next environment")
    assert len(summary.to_frame()) == 122


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"no ppv\. Make it with a threshold"):
        summarize(groups=SITES, measures="ppv")
    with pytest.raises(ValueError, match="Each of measures must be"):
        summarize(groups=SITES, measures=["f1"])
    with pytest.raises(ValueError, match="no rmse, because it is of classes"):
        summarize(groups=SITES, measures="rmse")


def test_the_heading_says_what_an_event_is():
    def heading(y, p, **options):
        return (
            environment_summary(y, p, groups=SITES, n_resamples=0, **options).to_frame().columns[1]
        )

    y, both = np.where(Y, "disease", "healthy"), np.c_[P, 1 - P]
    assert heading(Y, P) == "Events"
    assert heading(y, both) == "Events (healthy)"
    assert heading(y, both, pos_label="disease") == "Events (disease)"
    assert heading(y, pd.Series(P, name="disease")) == "Events (disease)"
    assert heading(np.arange(1200) % 3, RNG.dirichlet([1, 1, 1], 1200)) == "Correct"
