import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skunderspec.plotting import ShortcutDisplay
from skunderspec.shortcuts import find_shortcuts

NAME, CLASSES = r"$5 to $10 <b>", np.array([r"$\x$", "_well"])
_rng = np.random.default_rng(0)
SITES, Y = np.arange(1200) % 3, _rng.integers(2, size=1200)
CUE = Y ^ (_rng.random(1200) < np.array([0.01, 0.1, 0.25])[SITES])
X = pd.DataFrame({"age": _rng.normal(1.5 * Y), NAME: CUE})


@pytest.fixture(scope="module")
def report():
    return find_shortcuts(X, CLASSES[Y], groups=SITES, random_state=0)


def test_it_draws_the_table_and_the_sites(report):
    display, table = ShortcutDisplay.from_report(report), report.table
    accuracy, gain, sites = display.ax_
    _, fails, holds = accuracy.collections
    assert_allclose(fails.get_offsets()[:, 0], table["accuracy_fails"])
    assert_allclose(holds.get_offsets()[:, 0], table["accuracy_holds"])
    assert_allclose([bar.lines[0].get_xdata()[0] for bar in gain.containers], table["gain"])
    assert [text.get_text() for text in gain.texts] == table["verdict"].tolist()
    agreement = [np.mean((CUE == Y)[site == SITES]) for site in range(3)]
    assert_allclose(sites.collections[0].get_offsets()[:, 0], agreement)
    assert display.example_ax_.size == 0


def test_each_image_is_in_the_panel_of_its_class_and_value(report):
    images = np.ones((1200, 3, 5, 5)) * np.c_[Y, CUE, CUE][..., None, None]
    display = ShortcutDisplay.from_report(report, [(image, 0) for image in images], n_rows=2)
    for (label, value), panel in np.ndenumerate(display.example_ax_):
        colours = [inset.images[0].get_array()[0, 0].tolist() for inset in panel.child_axes]
        assert colours == [[label, value, value]] * 2
        kind = "holds" if label == value else "fails"
        assert panel.get_xlabel().startswith(f"{kind}: {np.sum((label == Y) & (value == CUE))} ")


def test_users_text_stays_text(report, drawn_text):
    texts = pd.Series([rf"costs $\{cue}$" for cue in CUE], index=np.arange(1200)[::-1])
    display = ShortcutDisplay.from_report(report, texts, cue=NAME)
    drawn = drawn_text(display)
    assert {r"costs $\0$", r"class $\x$", "class _well"} <= drawn
    assert {f"{NAME} is 0", f"{NAME} is 1"} <= drawn
    assert {text.get_text() for text in display.example_ax_[0, 1].texts} == {r"costs $\1$"}


def test_it_draws_on_given_axes(report):
    figure, axes = plt.subplots(7)
    display = ShortcutDisplay.from_report(report, ["a"] * 1200, ax=axes)
    assert [*display.ax_, *display.example_ax_.flat] == [*axes]
    assert display.figure_ is figure


def test_a_cue_that_never_fails_and_no_cue_at_all(drawn_text):
    leak = find_shortcuts(pd.DataFrame({"treated": Y}), Y, random_state=0)
    assert "hardly ever fails" in drawn_text(ShortcutDisplay.from_report(leak, ["a"] * 1200))
    nothing = find_shortcuts(np.ones((1200, 2)), Y, random_state=0)
    assert "No cue was found." in drawn_text(ShortcutDisplay.from_report(nothing, ["a"] * 1200))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"items": ["a"]}, "1 entries, but the search had 1,200 rows"),
        ({"items": ["a"] * 1200, "cue": "weight"}, "There is no cue 'weight'"),
        ({"items": ["a"] * 1200, "n_rows": 13}, "n_rows must be"),
        ({"items": np.ones((1200, 4))}, "A picture has shape"),
    ],
)
def test_refusals(report, options, message):
    with pytest.raises(ValueError, match=message):
        ShortcutDisplay.from_report(report, **options)
    with pytest.raises(TypeError, match="must be a ShortcutReport"):
        ShortcutDisplay.from_report(report.table)
