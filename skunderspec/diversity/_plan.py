"""The second stage of a fit: from the user's wishes and the cues found to one plan."""

from dataclasses import dataclass, replace

import numpy as np

from skunderspec._nn.scaling import Scaling
from skunderspec._nn.settings import resolve
from skunderspec._saving import stored
from skunderspec.diversity._cues import Finding, Grouping
from skunderspec.diversity._request import Request
from skunderspec.diversity._sample import RowSample
from skunderspec.diversity._task import MemberTask, is_linear
from skunderspec.shortcuts._recombination import CueReader

MAX_AUTO_MEMBERS = 12


@stored("member plan")
@dataclass(frozen=True)
class MemberPlan:
    """What every "auto" came to."""

    independence: str
    n_members: int
    independence_weight: float
    manifold_weight: float
    scaling: Scaling | None  # from X to the members' inputs
    groups: np.ndarray | None = None  # of each of those inputs; None if every one stands alone
    first_groups: np.ndarray | None = None  # on which each member warms up
    reader: CueReader | None = None  # of the cues that the members imitate
    fine_tune: bool = True
    per_row_masks: bool = False
    stable_member: int | None = None  # the one that does without a shortcut that is shown

    @property
    def constrained(self) -> slice | np.ndarray:
        """The inputs that the penalties act on."""
        if self.groups is None or self.groups.min() >= 0:
            return slice(None)
        return np.flatnonzero(self.groups >= 0)

    def overruled_by(self, request: Request) -> "MemberPlan":
        """A value that the user gave always stands."""
        is_soft = request.manifold is not None and request.manifold_constraint == "soft"
        manifold_weight = resolve(request.manifold_weight, self.manifold_weight)
        return replace(
            self,
            independence_weight=resolve(request.independence_weight, self.independence_weight),
            manifold_weight=manifold_weight if is_soft else 0.0,
            fine_tune=request.fine_tune and self.independence in ("support", "cosine"),
            per_row_masks=request.per_row_masks,
        )

    def continued(self, request: Request) -> "MemberPlan":
        for name, value in {
            "n_estimators": self.n_members,
            "independence": self.independence,
        }.items():
            if getattr(request, name) not in ("auto", value):
                raise ValueError(
                    f"warm_start=True continues a fit with {name}={value!r}; got "
                    f"{getattr(request, name)!r}. Restore it, or set warm_start=False."
                )
        return self.overruled_by(request)


def make_plan(
    request: Request, task: MemberTask, sample: RowSample | None, found: Finding
) -> MemberPlan:
    by_source = {None: "cosine", "recombination": "prediction", "reweighting": "reweighting"}
    suited = "prediction" if sample is None else by_source.get(found.source, "support")
    independence = resolve(request.independence, suited)
    n_members = resolve(request.n_estimators, found.n_cues if found.source else 0)
    if not n_members and sample is not None and independence in ("support", "cosine"):
        # The paper's number for two classes. Each further class adds a logit that can differ.
        wanted = sample.dimension * (task.n_classes - 1)
        n_members = max(2, min(wanted, sample.X.shape[1], MAX_AUTO_MEMBERS))
    n_members = n_members or 2

    # Hidden layers find many ways around the cosine, so they need both penalties to be strong.
    cosine = (10.0, 0.01) if is_linear(task.settings) else (100.0, 1.0)
    weights = {"support": (100.0, 0.01), "prediction": (1.0, 0.0), "cosine": cosine}.get(
        independence, (0.0, 0.0)
    )
    if found.source == "components":  # which span nothing but the data's principal subspace
        weights = weights[0], 0.0

    grouping, first_groups = found.grouping, None
    if independence == "support" and grouping is not None:
        grouping, first_groups = _share_out(grouping, found.strengths, n_members)
    elif grouping is not None and grouping.links is not None:
        grouping = None  # only groups that the user named bind the other kinds
    scaling, groups = found.unmixing or task.rows.scaling, grouping.labels if grouping else None
    cues = np.arange(n_members) if first_groups is None else first_groups
    stable = next((m for m, cue in enumerate(cues) if cue == found.stable_cue), None)
    plan = MemberPlan(
        independence, n_members, *weights, scaling, groups, first_groups, found.reader
    )
    return replace(plan, stable_member=stable).overruled_by(request)


def _share_out(
    grouping: Grouping, strengths: np.ndarray, n_members: int
) -> tuple[Grouping, np.ndarray]:
    """A group for each member, the strongest first. Cues with signal to spare are split."""
    if grouping.links is None or n_members <= np.count_nonzero(strengths):
        return grouping, np.resize(np.argsort(-strengths, kind="stable"), n_members)
    sizes = np.bincount(grouping.labels)
    if not strengths.any():
        strengths = np.where(np.arange(len(sizes)) == sizes.argmax(), 0.5, 0)
    signal, n_parts = strengths**2 / (1.01 - strengths**2), (strengths > 0).astype(int)
    while (
        n_parts.sum() < n_members and (claims := signal / (n_parts + 1) * (n_parts < sizes)).any()
    ):
        n_parts[claims.argmax()] += 1
    for group in np.flatnonzero(n_parts > 1):
        grouping = grouping.split(int(group), n_parts[group])
    new_parts = np.arange(len(sizes), grouping.n_groups)
    return grouping, np.resize(np.concatenate([np.flatnonzero(n_parts), new_parts]), n_members)
