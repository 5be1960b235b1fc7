"""The private names and layouts in files of 0.1.0. No other module knows them."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

State = dict[str, Any]

# What each old name stands for: the `stored` kind of a helper, or "module:name" for something
# that must load as itself. An entry takes effect once its module is gone, so a helper that
# leaves its module takes the module's name with it.
OLD_NAMES = {
    "skunderspec._nn.scaling": {"Scaling": "scaling"},
    "skunderspec.diversity._combination": {"Combination": "combination"},
    "skunderspec.diversity._masks": {"FixedMasks": "fixed masks", "RowMasks": "row masks"},
    "skunderspec.diversity._members": {"Members": "members", "StoredMLP": "stacked layers"},
    "skunderspec.diversity._networks": {"ModuleStack": "module stack"},
    "skunderspec.diversity._unmixing": {"Unmixing": "unmixing"},
    "skunderspec.manifold._vae": {"BentMap": "bent map"},
}


def _add_no_verdict(state: State) -> None:
    if "penalty_weight_" in state:
        state["shortcut_found_"] = None


def _name_the_metric(state: State) -> None:
    function, greater_is_better, response_method, *_ = state["metric"]
    is_private = getattr(function, "__module__", "") == "skunderspec.metrics._scores"
    state["metric"] = function.__name__ if is_private else function
    state.update(greater_is_better=greater_is_better, response_method=response_method)
    del state["sign"]


def _keep_the_fitted_scale(state: State) -> None:
    """A map was fitted to whatever its adapter read then: labels, or a sigmoid as logits."""
    source: Any = state.get("estimator_")
    is_frozen = type(source).__name__ == "FrozenEstimator"
    adapter = source.estimator if is_frozen else source
    if type(adapter).__name__ != "ModelAdapter":
        return
    settings = adapter.get_params(deep=False)
    model = settings["model"]
    if settings["output"] == "auto":
        is_module = any(base.__module__.startswith("torch.nn") for base in type(model).__mro__)
        settings["output"] = "logit" if is_module else "probability"
    if hasattr(model, "inplace_predict") and model.attr("best_iteration") is not None:
        settings["model"] = model.copy()  # a Booster that stopped early gave all of its trees
        settings["model"].set_attr(best_iteration=None)
    elif hasattr(model, "classes_"):
        settings["model"] = model.predict
    adapter = type(adapter)(**settings | {"classes": state["classes_"]})
    state["estimator_"] = type(source)(adapter) if is_frozen else adapter


def _unstack_modules(members: State) -> None:
    """A user's modules were kept inside a torch module of ours."""
    stack = members["networks"]
    if stack["_skunderspec_kind"] == "module stack":
        means, mask = stack["_buffers"]["means"], stack["_buffers"]["mask"]
        members["networks"] = {
            "_skunderspec_kind": "modules",
            "modules": list(stack["_modules"]["members"]),
            "n_outputs": stack["n_outputs"],
            "means": means.double().numpy(),
            "mask": None if mask is None else mask[:, 0].numpy(),
            "offsets": None,
        }


def _add_the_plan(state: State) -> None:
    if "_members" not in state:  # it was never fitted
        return
    members, masks = state.pop("_members"), state.pop("_masks")
    for networks in members, masks.get("source", members):
        _unstack_modules(networks)
    (mean, gain, spreads), _ = state.pop("_columns"), state.pop("_gain")
    state["_features"] = {
        "_skunderspec_kind": "features",
        "statistics": {
            "_skunderspec_kind": "scaling",
            "mean": mean,
            "gain": gain,
            "total_variance": float(spreads @ spreads),
        },
        "spreads": spreads,
        "units": np.ones_like(spreads),
        "group_names": state.pop("_group_names"),
        "group_labels": state.pop("_group_labels"),
    }
    plan = {
        "_skunderspec_kind": "member plan",
        "independence": state["independence_"],
        "n_members": state["n_estimators_"],
        "independence_weight": state["independence_weight_"],
        "manifold_weight": state["manifold_weight_"],
        "scaling": members["scaling"],
        "groups": state["_features"]["group_labels"],
    }
    state["cues_"] = None
    state["_fit"] = {
        "_skunderspec_kind": "ensemble fit",
        "plan": plan,
        "schedule": None,
        "members": members,
        "masks": masks,
        "combination": state.pop("_combination"),
        "seen": np.zeros(0, dtype=np.int64),
    }


# By the name of a public class. Each edits a state in which every helper is a plain dict.
_UPGRADES: dict[str, Callable[[State], None]] = {
    "CLOvEClassifier": _add_no_verdict,
    "CLOvERegressor": _add_no_verdict,
    "IdentityCalibrator": _keep_the_fitted_scale,
    "RobustIsotonicCalibrator": _keep_the_fitted_scale,
    "RobustLogisticCalibrator": _keep_the_fitted_scale,
    "DiverseEnsembleClassifier": _add_the_plan,
    "MemberClassifier": lambda state: _unstack_modules(state["_network"]),
    "EnvironmentScorer": _name_the_metric,
}


def upgrade(cls: type, state: State) -> None:
    """Give the state of an object of 0.1.0 the layout of format 2, in place."""
    for base in cls.__mro__:
        if base.__module__.startswith(f"{__package__}.") and base.__name__ in _UPGRADES:
            _UPGRADES[base.__name__](state)


class _OldModules(MetaPathFinder, Loader):
    """pickle and skops both import a file's names, so this serves the modules that are gone."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in OLD_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        for name, meaning in OLD_NAMES[module.__name__].items():
            home, _, present_name = meaning.partition(":")
            if present_name:
                setattr(module, name, getattr(import_module(home), present_name))
            else:
                setattr(module, name, type(name, (), {"_stored_kind": meaning}))


def serve_old_modules() -> None:
    sys.meta_path.append(_OldModules())
