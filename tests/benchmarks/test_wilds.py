"""The WILDS script, on small generated folders with the layout of the real ones."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from benchmarks import _slides, wilds
from benchmarks._wilds_folders import extract_features, read_camelyon17, read_fmow
from skunderspec import ManifoldProjector

pytestmark = pytest.mark.filterwarnings("ignore::skunderspec.exceptions.EnvironmentWarning")


def save_image(path, label, rng):
    """The colour channel with the label's number is the bright one."""
    pixels = rng.integers(100, size=(2, 2, 3), dtype=np.uint8)
    pixels[..., label] += 150
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.fixture(scope="module")
def camelyon(tmp_path_factory):
    folder, rng, records = tmp_path_factory.mktemp("camelyon17"), np.random.default_rng(0), []
    for center, tumor, x in product(range(5), range(2), range(20)):
        slide = f"patient_00{center}_node_3"
        save_image(folder / f"patches/{slide}/patch_{slide}_x_{x}_y_{tumor}.png", tumor, rng)
        records.append((f"00{center}", 3, x, tumor, tumor, center, center, int(x < 5)))
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    pd.DataFrame(records, columns=columns).to_csv(folder / "metadata.csv")
    return folder


@pytest.fixture(scope="module")
def fmow(tmp_path_factory):
    folder, rng, records = tmp_path_factory.mktemp("fmow"), np.random.default_rng(0), []
    times = ["2013-01-01T05:29:59+05:30", "2013-01-01T00:00:00.125Z", "2016-01-01T00:00:00Z"]
    splits, countries = ["seq", "train", "val", "test"], ["FRA", "KEN", "???"]
    for split, time, country, label, _ in product(splits, times, countries, range(3), range(3)):
        save_image(folder / f"images/rgb_img_{len(records)}.png", label, rng)
        records.append((split, time, ["airport", "barn", "dam"][label], country))
    columns = ["split", "timestamp", "category", "country_code"]
    pd.DataFrame(records, columns=columns).to_csv(folder / "rgb_metadata.csv", index=False)
    regions = pd.DataFrame({"alpha-3": ["FRA", "KEN"], "region": ["Europe", "Africa"]})
    regions.to_csv(folder / "country_code_mapping.csv", index=False)
    return folder


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run the command line with short fits, and return the tables that it shows."""
    for module, name in [(wilds, "DiverseEnsembleClassifier"), (_slides, "CLOvEClassifier")]:
        monkeypatch.setattr(module, name, partial(getattr(module, name), max_iter=20))
    brief_vae = ManifoldProjector(2, method="vae", max_iter=20)
    for name in ("soft VAE", "hard VAE"):
        monkeypatch.setitem(wilds.ENSEMBLES[name], "manifold", brief_vae)

    def run(data_set, folder):
        tables = []
        monkeypatch.setattr(wilds, "show", lambda _, table: tables.append(table))
        options = ["--extractor", "torch.nn:Flatten", "--width", "8", "--cache", str(tmp_path)]
        wilds.main([data_set, str(folder), *options])
        return tables

    return run


def test_two_hospitals_are_held_out_whatever_their_split_says(camelyon):
    counts = read_camelyon17(camelyon).value_counts(["environment", "split"]).to_dict()
    in_domain = {(e, s): n for e in (0, 3, 4) for s, n in [("train", 30), ("id_val", 10)]}
    assert counts == {**in_domain, (1, "val"): 40, (2, "test"): 40}


def test_fmow_is_split_by_year_and_its_files_count_the_dropped_rows(fmow):
    rows = read_fmow(fmow)
    # Blocks of 27 files: three periods each of seq, train, val and test.
    blocks = rows["path"].str.extract(r"(\d+)")[0].astype(int) // 27
    expected = {(3, "train"), (6, "id_val"), (7, "val"), (9, "id_test"), (11, "test")}
    assert set(zip(blocks, rows["split"], strict=True)) == expected
    assert rows["environment"].value_counts().to_dict() == {"Europe": 45, "Africa": 45, "Other": 45}


def edited(folder, name, edit, destination):
    """A folder with the same tables, of which one went through ``edit``."""
    for path in folder.glob("*.csv"):
        table = pd.read_csv(path, dtype=str)
        (edit(table) if path.name == name else table).to_csv(destination / path.name, index=False)
    return destination


@pytest.mark.parametrize("name", ["rgb_metadata.csv", "country_code_mapping.csv"])
@pytest.mark.parametrize("respell", [str.lower, str.upper, " {} ".format])
def test_letter_case_and_spaces_do_not_matter(fmow, tmp_path, name, respell):
    folder = edited(fmow, name, lambda table: table.map(respell).rename(columns=respell), tmp_path)
    pd.testing.assert_frame_equal(read_fmow(folder), read_fmow(fmow))


def test_patients_get_back_the_zeros_that_a_spreadsheet_drops(camelyon, tmp_path):
    folder = edited(camelyon, "metadata.csv", lambda t: t.astype({"patient": int}), tmp_path)
    pd.testing.assert_frame_equal(read_camelyon17(folder), read_camelyon17(camelyon))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("metadata.csv", lambda t: t.drop(columns="center"), "lacks the column center"),
        ("metadata.csv", lambda t: t.assign(split="2"), "row 1 of .*, split is '2'"),
        ("rgb_metadata.csv", lambda t: t.drop(columns="split"), "lacks the column split"),
        ("rgb_metadata.csv", lambda t: t.assign(timestamp="1/2/13"), "timestamp is '1/2/13'"),
        ("rgb_metadata.csv", lambda t: t.assign(country_code="FR"), "knows none of the country"),
        ("country_code_mapping.csv", lambda t: t[["region"]], "lacks the column alpha-3"),
        ("country_code_mapping.csv", lambda t: t.replace("KEN", "FRA"), "several regions for FRA"),
    ],
)
def test_a_broken_table_is_named(camelyon, fmow, tmp_path, name, edit, message):
    read, folder = (read_camelyon17, camelyon) if name == "metadata.csv" else (read_fmow, fmow)
    with pytest.raises(ValueError, match=message):
        read(edited(folder, name, edit, tmp_path))


def test_the_extractor_sees_normalised_channels_and_is_frozen(tmp_path):
    Image.new("RGBA", (1, 1), (255, 0, 51, 255)).save(tmp_path / "one.png")
    features = extract_features([tmp_path / "one.png"] * 130, torch.nn.Dropout(), "cpu")
    expected = [(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225]
    np.testing.assert_allclose(features, np.tile(expected, (130, 1)), rtol=1e-5)


def test_the_worst_region_leaves_out_other():
    rows = pd.DataFrame({"y": 1, "environment": ["Asia", "Asia", "Europe", "Other", "Other"]})
    predictions = np.array([1, 0, 1, 0, 0])
    assert wilds.percent_correct(predictions, rows, worst_region=True) == 50
    assert wilds.percent_correct(predictions, rows, worst_region=False) == 40


def test_camelyon_gets_both_experiments(run, camelyon):
    calibration, diversity = run("camelyon17", camelyon)
    assert calibration.shape == (3, 4)
    assert (calibration >= 90).all(axis=None)
    assert list(diversity.index) == ["ERM", *wilds.ENSEMBLES]
    assert (diversity >= 90).all(axis=None)


def test_fmow_gets_the_calibration_experiment(run, fmow):
    [table] = run("fmow", fmow)
    assert list(table.index) == ["ERM", "CORAL", "IRM"]
    assert list(table.columns) == ["original", "naive", "robust", "CLOvE"]
    assert (table.drop(index="IRM") >= 70).all(axis=None)
    assert (table.loc["IRM"] >= 60).all()  # its penalty is mostly noise on so few rows
