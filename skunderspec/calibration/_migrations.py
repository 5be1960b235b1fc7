"""Today's layout for the states that earlier releases saved."""

from typing import Any

import numpy as np

from skunderspec._table import hash_token

State = dict[str, Any]


def assumed_share(score_range: np.ndarray) -> float:
    """A generous share of scores from 0 to 1, for a map that recorded only their range."""
    return 0.75 if abs(score_range[0]) > 1 else 1.0


def migrate_calibrator(state: State, version: int) -> None:
    if "score_range_" in state:
        state["_share_from_0_to_1_"] = assumed_share(state["score_range_"])


def migrate_adapted(state: State, version: int) -> None:
    if "_features_" not in state:  # it was never fitted
        return
    old = state.pop("_features_")
    types = np.full(old["n_columns"], "other", dtype="U8")
    types[old["numbers"]] = "number"
    features = [(column, "number", 0.0) for column in old["numbers"]]
    for column, words in old["vocabularies"]:
        types[column] = "text"
        features += [(column, "word", hash_token(word)) for word in words]
    features = [features[at] for at in old["kept"]]
    columns = np.array([column for column, _, _ in features], dtype=np.intp)
    kinds = np.array([kind for _, kind, _ in features], dtype="U8")
    source = "X" if state["estimator_"] is not None else "scores"
    if state["transformer_"] is not None:
        source = "transformer"
    names = state.get("feature_names_in_") if source == "X" else None
    names = names.tolist() if names is not None and len(names) == len(types) else None
    state["_feature_source_"] = source if state.pop("_uses_features_") else None
    state["_features_"] = {
        "_skunderspec_kind": "standard features",
        "vectorizer": {
            "_skunderspec_kind": "table vectorizer",
            "column_names": names,
            "types": types,
            "columns": columns,
            "kinds": kinds,
            "keys": np.where(kinds == "number", old["centres"], [key for _, _, key in features]),
            "is_sparse": False,
        },
        "centres": old["centres"],
        "scales": old["scales"],
        "shares": old["shares"],
    }
    state["_corrections_"] = state["_corrections_"] | {"tail_slope": 0.0}
    used = [] if source == "scores" else np.unique(columns).tolist()
    state["columns_used_"] = [names[column] if names else column for column in used]
    state |= {"_share_from_0_to_1_": 1.0, "_rescaling_": None}
    state |= {"held_out_gain_": np.nan, "held_out_gain_se_": np.nan}
    state["score_range_"] = np.full(2, np.nan)
