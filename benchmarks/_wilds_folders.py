"""Reading the folders of WILDS 2.0.0, and turning their images into frozen features."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn
from tqdm import tqdm

# The ImageNet statistics, with which the WILDS models were trained.
PIXEL_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
PIXEL_DEVIATION = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
BATCH_SIZE = 128


def read_camelyon17(folder: Path) -> pd.DataFrame:
    """One row per image, with its path, y, environment (the hospital) and split."""
    numbers = dict.fromkeys(["patient", "node", "x_coord", "y_coord"], r"\d+")
    patterns = numbers | {"tumor": "[01]", "center": "[0-4]", "split": "[01]"}
    table = _read_table(folder / "metadata.csv", patterns)
    # A spreadsheet drops the zeros of patient 004.
    slide = "patient_" + table["patient"].str.zfill(3) + "_node_" + table["node"]
    place = "_x_" + table["x_coord"] + "_y_" + table["y_coord"]
    in_domain = table["split"].map({"0": "train", "1": "id_val"})
    return pd.DataFrame(
        {
            "path": "patches/" + slide + "/patch_" + slide + place + ".png",
            "y": table["tumor"].astype(int),
            "environment": table["center"].astype(int),
            "split": table["center"].map({"1": "val", "2": "test"}).fillna(in_domain),
        }
    )


def read_fmow(folder: Path) -> pd.DataFrame:
    """Likewise, with the region as the environment. Rows outside every split are dropped."""
    patterns = {
        "split": "train|val|test|seq",
        "timestamp": r"\d{4}-\d\d-\d\d.*",
        "category": ".+",
        "country_code": ".*",
    }
    table = _read_table(folder / "rgb_metadata.csv", patterns)
    year = pd.to_datetime(table["timestamp"].str.upper(), format="ISO8601", utc=True).dt.year
    split = table["split"].map({"train": "train", "val": "id_val", "test": "id_test"})
    split = split.where(year < 2013)
    split[year.between(2013, 2015) & (table["split"] == "val")] = "val"
    split[(year >= 2016) & (table["split"] == "test")] = "test"
    rows = pd.DataFrame(
        {
            "path": [f"images/rgb_img_{row}.png" for row in range(len(table))],
            "y": table["category"],
            "environment": _regions(table["country_code"], folder / "country_code_mapping.csv"),
            "split": split,
        }
    )
    return rows[split.notna()].reset_index(drop=True)


def _regions(codes: pd.Series, path: Path) -> pd.Series:
    mapping = _read_table(path, {"alpha-3": "[a-z]{3}", "region": ".*"}).drop_duplicates()
    twice = mapping["alpha-3"][mapping["alpha-3"].duplicated()]
    if len(twice):
        raise ValueError(f"{path} gives several regions for {twice.iloc[0].upper()}. Keep one.")
    regions = codes.map(mapping.set_index("alpha-3")["region"].str.title())
    if regions.isna().all():
        raise ValueError(f"{path} knows none of the country codes, such as {codes.iloc[0]!r}.")
    return regions.fillna("").replace("", "Other")


def _read_table(path: Path, patterns: dict[str, str]) -> pd.DataFrame:
    """These columns, as text in lower case. Each value must match its column's pattern."""
    try:
        table = pd.read_csv(
            path, dtype=str, na_filter=False, skipinitialspace=True, index_col=False
        )
    except ValueError as error:
        raise ValueError(f"{path} is no comma-separated table in UTF-8: {error}") from error
    table.columns = table.columns.str.strip().str.lower()
    if missing := [name for name in patterns if list(table).count(name) != 1]:
        raise ValueError(
            f"{path} lacks the column {', '.join(missing)}, or has it twice. Its first line "
            f"names {list(table)}. Use the comma-separated file of WILDS 2.0.0."
        )
    table = table[list(patterns)].apply(lambda column: column.str.strip().str.lower())
    table = table[(table != "").any(axis=1)]
    if table.empty:
        raise ValueError(f"{path} has no rows.")
    for name, pattern in patterns.items():
        odd = table[name][~table[name].str.fullmatch(pattern)]
        if len(odd):
            raise ValueError(
                f"In row {odd.index[0] + 1} of {path}, {name} is {odd.iloc[0]!r}, which does not "
                f"match {pattern}. Use the file of WILDS 2.0.0."
            )
    return table.reset_index(drop=True)


@torch.no_grad()
def extract_features(paths: list[Path], extractor: nn.Module, device: str) -> np.ndarray:
    """The extractor's flattened outputs for normalised RGB images, (n_images, n_features)."""
    extractor = extractor.eval().to(device)
    features = []
    for start in tqdm(range(0, len(paths), BATCH_SIZE), desc="features", disable=None):
        pixels = np.stack([_read_image(path) for path in paths[start : start + BATCH_SIZE]])
        images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - PIXEL_MEAN) / PIXEL_DEVIATION
        features.append(extractor(images.to(device)).flatten(1).cpu().numpy())
    return np.concatenate(features)


def _read_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))
