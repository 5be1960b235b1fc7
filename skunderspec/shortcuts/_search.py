"""From candidates to judged cues: screen them with a linear model, then try the user's own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skunderspec.shortcuts._column_cues import Columns
from skunderspec.shortcuts._cue import Cue
from skunderspec.shortcuts._hidden import AdditiveModel, HiddenCue
from skunderspec.shortcuts._ridge import Ridge
from skunderspec.shortcuts._sites import SiteTest, compare_sites, separation_of_sites
from skunderspec.shortcuts._target import Target, TargetTest, compare_target, model_for_target
from skunderspec.shortcuts._tied import tied_cues
from skunderspec.shortcuts._trials import LinearTrial, ModelTrial, make_folds, takes_weights
from skunderspec.shortcuts._verdict import MIN_FAILING, Evidence, compare, weigh
from skunderspec.shortcuts._weights import subsample

_MIN_UNITS, _FEW_FAILING = 20, 8
_N_COLUMN_CUES, _N_WORD_CUES = 16, 8
_MIN_STRENGTH, _INDEPENDENCE_LEVEL = 0.025, 1e-3
_BEYOND_DOUBT = 1e-20  # the sites' p-value, below which a cue is tried within each site
# Correlations between the failures of two cues.
_SAME, _FOLLOWS, _ALIKE, _PART = 0.9, 0.7, 0.5, 0.3


@dataclass(eq=False)
class Finding:
    cue: Cue
    evidence: Evidence
    sites: SiteTest | None
    plain: np.ndarray  # the held-out margins of the model
    refit: np.ndarray  # and of the model without the cue
    # The shortcut whose refit stands for the plain model, and the cue in the sample that it leaves.
    after: "tuple[Finding, Cue] | None" = None

    @property
    def measured(self) -> Cue:
        return self.after[1] if self.after else self.cue

    @property
    def is_labels_own(self) -> bool:
        """Whether a hidden cue is just the label without its noise: the refit runs backwards."""
        evidence = self.evidence
        return self.cue.kind == "hidden" and evidence.removed_holds < 1 / evidence.n_classes

    def reweigh(self, plain: np.ndarray, refit: np.ndarray) -> None:
        """Measure again, from other margins."""
        names = "rank", "separation", *TargetTest._fields
        kept = {name: getattr(self.evidence, name) for name in names}
        is_entangled = self.evidence.is_entangled or bool(self.after)
        evidence = weigh(self.measured, plain, refit, self.sites)
        self.evidence = replace(evidence, is_entangled=is_entangled, **kept)
        self.plain, self.refit = plain, refit

    @property
    def harm(self) -> tuple[int, float]:
        """The verdict, and then what is at stake.

        With few failing rows the gain is mostly noise. The accuracy that the model would lose, if
        the cue stopped agreeing with the label, is known far better, and so counts too.
        """
        evidence, strength = self.evidence, self.cue.strength
        level = ["harmless", "suspect", "shortcut"].index(evidence.verdict)
        if not evidence.is_removable:  # a cue that never fails may decide everything
            return level, level * strength
        doubt = min(_FEW_FAILING / evidence.n_failing_per_cell, 1)
        return level, evidence.gain + doubt * strength * (evidence.holds - evidence.fails) / 2


def column_cues(columns: Columns, required: list[str]) -> list[Cue]:
    """The strongest cues that follow a column, and those that the user asked for by name."""
    cues = sorted(columns.candidates(required), key=lambda cue: -cue.strength)
    most = _N_WORD_CUES if columns.vectorizer.is_sparse else _N_COLUMN_CUES
    chosen = [cue for cue in cues if _follows_label(cue)][:most]
    return chosen + [cue for cue in cues if cue.name in required and cue not in chosen]


def hidden_cues(found: Iterable[HiddenCue], columns: Columns) -> list[Cue]:
    """The distinct ones that follow the label and are not the label itself."""
    cues: list[Cue] = []
    for hidden in found:
        levels = [f"value {value}" for value in range(hidden.logits.shape[1])]
        cue = Cue(columns.sample, "hidden", "", "", levels, hidden.values, hidden.reader)
        is_new = all(cue.overlap(other) < _SAME for other in cues)
        if is_new and cue.n_failing >= MIN_FAILING and _follows_label(cue):
            cues.append(cue)
    return [_name_after_column(cue, columns) for cue in cues]


def _follows_label(cue: Cue) -> bool:
    return cue.strength >= _MIN_STRENGTH and cue.independence < _INDEPENDENCE_LEVEL


def _name_after_column(cue: Cue, columns: Columns) -> Cue:
    """Describe a hidden cue, or give the category, gap or word that it has turned out to be."""
    closest, closeness = columns.closest(cue, 5)
    is_spread = len(closest) == 5 and closeness[-1] > 0.8 * closeness[0]
    twin = columns.cue(closest[0]) if closest[0] in columns.telling and not is_spread else None
    if twin is not None and cue.overlap(twin) >= _FOLLOWS:
        if not twin.is_cut and cue.overlap(twin) >= _SAME:
            return twin
        return replace(cue, name=twin.name, description=f"a pattern that follows {twin.name}")
    if columns.vectorizer.column_names is None and "word" not in columns.vectorizer.kinds:
        return replace(cue, description="a pattern in many features")
    return replace(cue, description=f"a pattern in {columns.summarise(closest)}")


class Search:
    """Finds and judges cues in one sample. ``step`` is told of each piece of work."""

    def __init__(
        self, columns: Columns, target: Target | None, seed: int, step: Callable[[str], None]
    ) -> None:
        self.columns, self.target, self.seed, self.step = columns, target, seed, step
        self.sample = sample = columns.sample
        self.model = AdditiveModel(Ridge(columns.block.scaled, seed), sample.y, sample.n_classes)
        if target is not None:
            self.target_model = model_for_target(self.model, columns.block.scaled, target, seed)
        self.linear = LinearTrial(self.model.ridge.centred, sample, seed)
        has_sites = sample.sites is not None
        self.separation = separation_of_sites(self.model.ridge, sample) if has_sites else 0
        self.has_enough_rows = len(np.unique(sample.units)) >= _MIN_UNITS
        self.hidden: list[HiddenCue] = []
        step("looking for hidden cues")
        for cue in self.model.search(seed) if self.has_enough_rows else ():
            self.hidden.append(cue)
            step("looking for hidden cues")

    def screen(self, attributes: list[Cue], max_cues: int, required: list[str]) -> list[Finding]:
        """The most harmful distinct cues for a linear model, and those that must be listed."""
        cues = attributes + hidden_cues([cue for cue in self.hidden if cue.is_clear], self.columns)
        if self.has_enough_rows or required:
            cues += column_cues(self.columns, required)
        if not cues:
            return []
        plain = self.linear(self.sample.balanced)
        findings = [self._measure(cue, plain) for cue in cues]
        if any(f.cue.kind == "hidden" and f.evidence.shown_by == "sites" for f in findings):
            # The sites can tell whether a cue that is not clear is a purer form of that one.
            unclear = hidden_cues([cue for cue in self.hidden if not cue.is_clear], self.columns)
            tried = (self._measure(cue, plain) for cue in unclear)
            findings += [finding for finding in tried if finding.evidence.shown_by == "sites"]
        distinct = _distinct([f for f in findings if not f.is_labels_own], required)
        for rank, finding in enumerate(sorted(distinct, key=lambda f: -f.harm[1]), 1):
            finding.evidence = replace(finding.evidence, rank=rank)
        self._measure_in_turn(distinct)
        given = [f for f in distinct if f.cue.kind == "attribute" or f.cue.name in required]
        others = ranked([finding for finding in distinct if finding not in given])
        # A model that can tell the sites apart may lean on a cue that a linear one ignores.
        others.sort(key=lambda f: not (f.evidence.verdict == "shortcut" or f.cue.by_site))
        return ranked(given + others[:max_cues])

    def add_tied(self, findings: list[Finding], max_cues: int) -> list[Finding]:
        """If no cue explains much, look for some that only the target's rows can show."""
        if self.target is None or any(f.evidence.explains_much for f in findings):
            return findings
        self.step("looking for cues that come apart")
        rows, unlabeled = self.columns.block.scaled, self.target.block.scaled
        cues = tied_cues(rows, self.sample, unlabeled, self.seed)
        plain = self.linear(self.sample.balanced) if cues else np.zeros(0)
        tied = [Finding(cue, weigh(cue, plain, plain, None), None, plain, plain) for cue in cues]
        given = [finding for finding in findings if finding.cue.kind == "attribute"]
        return ranked(given + ranked([f for f in findings + tied if f not in given])[:max_cues])

    def _measure(self, cue: Cue, plain: np.ndarray) -> Finding:
        self.step("screening cues")
        sites = None if self.sample.sites is None else compare_sites(cue)
        cue.by_site = sites is not None and sites.p_value < _BEYOND_DOUBT
        refit = self.linear(cue.removed, cue) if cue.n_failing >= MIN_FAILING else plain
        evidence, shift = weigh(cue, plain, refit, sites), TargetTest()
        if self.target is not None and evidence.is_removable:
            shift = compare_target(cue, self.target_model, self.target)
        evidence = replace(
            evidence,
            separation=self.separation,
            is_entangled=cue.kind == "column" or not self.columns.is_embedding,
            **shift._asdict(),
        )
        return Finding(cue, evidence, sites, plain, refit)

    def _measure_in_turn(self, findings: list[Finding]) -> None:
        """Measure each further unstable cue with the shortcuts before it removed.

        A strong shortcut hides the model's need of a weaker one, and makes any cue that goes with
        it look unstable too.
        """
        others, all_hold = ranked(findings), np.ones(len(self.sample.y), dtype=bool)
        while others and others[0].evidence.verdict == "shortcut":
            first = others[0]
            all_hold &= first.cue.holds
            sample = replace(self.sample, weights=first.measured.removed)
            others = [
                f for f in others[1:] if f.evidence.is_removable and f.evidence.may_be_unstable
            ]
            for finding in others:
                self.step("screening cues")
                finding.after = first, replace(finding.cue, sample=sample)
                if finding.sites is not None:
                    finding.sites = compare_sites(finding.cue, all_hold)
                finding.reweigh(first.refit, self.linear(finding.measured.removed, finding.cue))
            others = ranked(others)

    def retry(
        self, findings: list[Finding], model: Any, X: Any, classes: np.ndarray, n_jobs: int | None
    ) -> tuple[list[Finding], str]:
        """The same cues with the user's model, and the way of reweighting that suits the first."""
        sample, seed, method = self.sample, self.seed, "upweight"
        if not findings:
            return [], method
        # Each finding comes after the one whose refit it needs.
        tried = dict.fromkeys(each for finding in findings for each in _with_earlier(finding))
        removable = [finding.measured for finding in tried if finding.evidence.is_removable]
        folds = make_folds(sample, next(iter(removable), None), seed)
        lots = np.random.default_rng(seed).permutation(len(sample.y))
        trial = ModelTrial(model, X, sample, classes, folds, lots, n_jobs)

        def subsampled(cue: Cue) -> np.ndarray:
            return subsample(sample.y, cue.removed, sample.balanced, lots)

        weightings = [sample.balanced, *(cue.removed for cue in removable[:1])]
        if removable and takes_weights(model):
            weightings.append(subsampled(removable[0]))
        self.step("fitting the estimator")
        plain, *first = trial(weightings)
        if len(first) == 2:
            better = compare(removable[0], first[1], first[0])
            if better.mean > better.error / 2:
                method, first = "subsample", first[1:]
        rest = [subsampled(cue) if method == "subsample" else cue.removed for cue in removable[1:]]
        self.step("fitting the estimator")
        refits = dict(zip(removable, first[:1] + (trial(rest) if rest else []), strict=True))
        for finding in tried:
            before = finding.after[0].refit if finding.after else plain
            finding.reweigh(before, refits.get(finding.measured, before))
        return ranked(findings), method


def _with_earlier(finding: Finding) -> list[Finding]:
    return [*(_with_earlier(finding.after[0]) if finding.after else []), finding]


def ranked(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.harm, reverse=True)


def _distinct(findings: list[Finding], required: list[str]) -> list[Finding]:
    """Of cues that are alike or share a name, keep the user's, or else the most harmful."""
    kept = [finding for finding in findings if finding.cue.kind == "attribute"]
    others = ranked([finding for finding in findings if finding.cue.kind != "attribute"])

    def preference(finding: Finding) -> tuple[bool, float]:
        """The version that the sites tell apart best is the purest."""
        is_shown = finding.evidence.shown_by == "sites"
        p_value = finding.evidence.p_value if is_shown else 1
        return finding.cue.name not in required, p_value

    others = [f for f in others if not any(_is_blend(f, column) for column in others)]
    # A column that merely shares in a hidden cue is a blurred copy of it.
    hidden = [f.cue for f in others if f.cue.kind == "hidden" and f.evidence.is_leant_on]
    others = [
        finding
        for finding in others
        if not finding.cue.is_cut
        or finding.cue.name in required
        or all(finding.cue.overlap(cue) < _FOLLOWS for cue in hidden)
    ]
    for finding in sorted(others, key=preference):
        cue = finding.cue
        is_taken = any(cue.name and cue.name == other.cue.name for other in kept)
        is_alike = any(cue.overlap(other.cue) >= _ALIKE for other in kept)
        if not is_taken and (not is_alike or cue.name in required):
            kept.append(finding)
    return kept


def _is_blend(hidden: Finding, column: Finding) -> bool:
    """Whether a hidden cue merely mixes an unstable column with other things.

    Removing the blend would leave much of the column, and hide that from the later trials.
    """
    if hidden.cue.kind != "hidden" or column.cue.kind != "column":
        return False
    own, other = hidden.evidence, column.evidence
    is_better = other.p_value < own.p_value or (other.gain > own.gain and not column.cue.is_cut)
    return other.is_unstable_by_site and is_better and hidden.cue.overlap(column.cue) >= _PART
