"""What each part of an audit found, in sentences for a reader who is no statistician."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from enum import IntEnum

import numpy as np
import pandas as pd

from skunderspec._saving import stored
from skunderspec.inspection._bad_sites import Shortfall
from skunderspec.inspection._explain import EnvironmentExplanation
from skunderspec.inspection._wording import (
    column_title,
    counted,
    figure,
    listed,
    percent,
    percent_range,
    printable,
    site_titles,
)
from skunderspec.thresholds import RobustThreshold

MOST_SITES = 3
_CHANCE_AUC = 0.55
_LEAST_GAIN, _BEYOND_LUCK = 0.01, 2.5  # a share of the Brier score, and standard deviations
_FEW_SITES, _USELESS_RANGE = 5, 0.5


class Rank(IntEnum):
    """How much a finding matters. Those up to RECORDING are problems."""

    NO_BETTER_THAN_CHANCE = 0
    NEW_SITE = 1
    LARGER_ERRORS = 2  # at the known sites, so these are ordered by their cost
    SHORTCUT = 3
    SITE_COLUMN = 4
    RECORDING = 5
    FORECAST = 6
    THRESHOLD = 7
    DOUBT = 8
    SOUND = 9
    NOT_COMPUTED = 10


@stored("audit finding")
@dataclass(frozen=True)
class Finding:
    rank: int
    headline: str
    details: tuple[str, ...] = ()
    cost: float = 0.0  # the mean Brier score over the sites that it adds

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", int(self.rank))  # a saved file names no private class

    @property
    def is_problem(self) -> bool:
        return self.rank <= Rank.RECORDING

    def __str__(self) -> str:
        return " ".join([self.headline, *self.details])


def bad_sites(shortfalls: list[Shortfall]) -> list[int]:
    """The worst first."""
    return list(dict.fromkeys(shortfall.site for shortfall in shortfalls))


def of_chance(report: pd.DataFrame) -> list[Finding]:
    if "r2" in report:
        if not (report["r2_high"].median() < 0):
            return []
        words = f"does worse than each site's own mean: R² is {report['r2'].median():.2f}"
    elif report["auc"].median() < _CHANCE_AUC:
        words = f"is little or no better than chance: the AUC is {report['auc'].median():.2f}"
    else:
        return []
    return [Finding(Rank.NO_BETTER_THAN_CHANCE, f"The model {words} at the median site.")]


def of_sites(
    report: pd.DataFrame,
    shortfalls: list[Shortfall],
    explanation: EnvironmentExplanation | None,
    is_top_label: bool,
) -> list[Finding]:
    titles, bad = site_titles(report.index), bad_sites(shortfalls)
    if len(report) < 2:
        return []
    if not bad:
        return [
            Finding(
                Rank.SOUND, f"None of the {len(report)} sites is shown to do worse than the others."
            )
        ]
    details = []
    for site in bad[:MOST_SITES]:
        own = [each for each in shortfalls if each.site == site]
        symptoms = listed(_symptom(each, is_top_label) for each in own[:2])
        cause = "" if explanation is None else f" {_cause(explanation, site, own)}"
        details.append(f"At {titles[site]} it {symptoms}.{cause}")
    if rest := bad[MOST_SITES:]:
        details.append(f"It also falls short at {listed(titles[site] for site in rest)}.")
    cost = 0.0
    if explanation is not None:
        excess = explanation.table[["gap", "relation"]].iloc[bad].max(axis=1).clip(lower=0)
        cost = float(excess.sum() / len(report))
    headline = f"The model falls short at {len(bad)} of the {len(report)} sites."
    return [Finding(Rank.LARGER_ERRORS, headline, tuple(details), cost)]


def _symptom(shortfall: Shortfall, is_top_label: bool) -> str:
    _, measure, value, usual, _ = shortfall
    if measure == "observed_expected":
        if is_top_label:
            how = f"{percent(abs(value - 1))} {'more' if value > 1 else 'less'}"
            return f"is right {how} often than it claims"
        if value == 0:
            return "predicts events, and none occurred"
        if value > 1:
            return f"understates the risk ({figure(value)} times as many events as predicted)"
        return f"overstates the risk (only {percent(value)} of the predicted events occur)"
    if measure == "auc":
        return f"ranks cases less well (AUC {value:.2f}, against {usual:.2f} elsewhere)"
    if measure == "slope":
        return f"is overconfident (calibration slope {value:z.2f}, where 1 is right)"
    if measure == "accuracy":
        return f"is right in {percent(value)} of the cases, against {percent(usual)} elsewhere"
    if measure == "bias":
        return f"predicts {figure(abs(value))} too {'high' if value > 0 else 'low'} on average"
    return f"makes larger errors (RMSE {figure(value, 3)}, against {figure(usual, 3)} elsewhere)"


def _cause(explanation: EnvironmentExplanation, site: int, shortfalls: list[Shortfall]) -> str:
    reasons, row = explanation._reasons_at(site), explanation.table.iloc[site]
    faults = reasons[reasons["is_fault"]]
    if len(faults):
        told = faults["description"].iloc[sorted({0, int(faults["move"].argmax())})]
        check = f"Check its data: {'; '.join(told)}."
        if faults["move"].max() >= reasons["move"].max():
            return check
    is_miscalibrated = any(
        each.measure in ("observed_expected", "slope", "bias") for each in shortfalls
    )
    if is_miscalibrated or row["relation"] > max(row["case_mix"], 0):
        cause = "The same prediction means something else there (a changed relation)."
    else:
        cause = "Its cases are harder to tell apart (case mix)."
    if len(faults):
        return f"{cause} {check}"
    return f"{cause} Its rows differ: {reasons['description'].iloc[0]}." if len(reasons) else cause


def of_columns(explanation: EnvironmentExplanation, n_sites: int, told: list[int]) -> list[Finding]:
    """A column that names the site, and faults at the sites that have not been ``told`` of."""
    findings, titles = [], site_titles(explanation.table.index)
    if names := explanation.site_columns:
        verb = "names" if len(names) == 1 else "each name"
        findings.append(
            Finding(
                Rank.SITE_COLUMN,
                f"The model reads {listed(map(column_title, names))}, which {verb} the site.",
                ("What it learnt from that does not carry over to a new site.",),
            )
        )
    faults = {
        site: fault.loc[fault["move"] == fault["move"].max()].iloc[0]
        for site in range(n_sites)
        if len(fault := explanation._reasons_at(site).query("is_fault"))
    }
    if untold := sorted(faults.keys() - told, key=lambda site: -faults[site]["move"]):
        details = [f"At {titles[site]}, {faults[site]['description']}." for site in untold[:2]]
        if rest := untold[2:]:
            details.append(f"Check {listed(titles[site] for site in rest)} too.")
        headline = f"A column that the model reads looks faulty at {counted(len(faults), 'site')}."
        findings.append(Finding(Rank.RECORDING, headline, tuple(details)))
    return findings


def of_new_site(
    explanation: EnvironmentExplanation | None, forecast: pd.DataFrame | None, is_forecast: bool
) -> list[Finding]:
    reasons = None if explanation is None else explanation._reasons_at(-1)
    words = [] if reasons is None else list(reasons["description"])
    is_outside = is_forecast and forecast is not None and bool(forecast["outside"].any())
    details = [f"There, {'; '.join(words)}."] if words else []
    if is_outside:
        details.append(
            "Its predictions lie outside those of the known sites, so the forecast and the "
            "threshold are extrapolations."
        )
    if not is_forecast:
        details.append(
            "The forecast and the threshold below do not hold there until that is mended."
        )
    if reasons is not None and reasons["is_fault"].any():
        return [Finding(Rank.NEW_SITE, "Check the new site's data before use.", tuple(details))]
    if is_outside:
        return [Finding(Rank.NEW_SITE, "The new site is unlike the known ones.", tuple(details))]
    if details:
        return [
            Finding(Rank.DOUBT, "The new site's cases differ from the others'.", tuple(details))
        ]
    return []


def of_forecast(forecast: pd.DataFrame, n_sites: int, is_top_label: bool) -> list[Finding]:
    ends = forecast[["new_low", "new_high"]].dropna()

    def between(measure: str, style: str) -> str:
        if style == "%":
            return percent_range(*ends.loc[measure])
        return " to ".join(figure(end) if style else f"{end:z.2f}" for end in ends.loc[measure])

    if "rmse" in forecast.index:
        phrases = {"rmse": ("an RMSE of {}", "figure"), "bias": ("a bias of {}", "figure")}
    elif is_top_label:
        phrases = {"accuracy": ("an accuracy of {}", "%"), "auc": ("an AUC of {}", "")}
    else:
        phrases = {
            "auc": ("an AUC of {}", ""),
            "observed_expected": ("{} events for each one predicted", "figure"),
        }
    expected = [
        phrase.format(between(measure, style))
        for measure, (phrase, style) in phrases.items()
        if measure in ends.index
    ]
    if not expected:
        return [Finding(Rank.NOT_COMPUTED, "Too few sites have enough rows for a forecast.")]
    site = "the new site" if "implied" in forecast else "the next site"
    if "auc" in ends.index and np.ptp(ends.loc["auc"]) > _USELESS_RANGE:
        words = f"The {n_sites} sites are too few or too unlike to say what to expect at {site}."
        return [Finding(Rank.FORECAST, words)]
    details = [f"With only {n_sites} sites, these ranges are wide."] if n_sites < _FEW_SITES else []
    return [Finding(Rank.FORECAST, f"At {site}, expect {listed(expected)}.", tuple(details))]


def of_own_threshold(forecast: pd.DataFrame, threshold: float) -> list[Finding]:
    ends = forecast.loc[["sensitivity", "specificity"], ["new_low", "new_high"]].dropna()
    ends = ends[ends["new_high"] - ends["new_low"] < 0.9]
    expected = [f"a {name} of {percent_range(*row)}" for name, row in ends.iterrows()]
    if not expected:
        return []
    return [
        Finding(Rank.THRESHOLD, f"At your threshold of {threshold:g}, expect {listed(expected)}.")
    ]


def of_threshold(result: RobustThreshold, metric: str, caveat: str) -> list[Finding]:
    price = result.summary["median"]
    other = "specificity" if metric in ("sensitivity", "npv") else "sensitivity"
    details = [
        f"At the median site it flags {percent(price['flagged'])} of the cases, with a {other} of "
        f"{percent(price[other])}."
    ]
    if result.summary.loc["flagged", "lowest"] > 0.99:
        details = ["It flags nearly every case, so it decides nothing."]
    # Rounded towards the promise, or the many rows that tie at the threshold could break it.
    rounding = ROUND_FLOOR if other == "specificity" else ROUND_CEILING
    shown = float(Context(3, rounding).create_decimal(repr(float(result.threshold))))
    headline = f"A threshold of {shown:g} gives {result.promise}."
    return [Finding(Rank.THRESHOLD, headline, (*details, *filter(None, [caveat])))]


def of_recalibration(table: pd.DataFrame, best: str) -> list[Finding]:
    if best == "none":
        return [
            Finding(
                Rank.SOUND, "Do not recalibrate: no one correction is shown to help at a new site."
            )
        ]
    row = table.loc[best]
    gain, method = -row["change"] / table.loc["none", "brier"], best.partition("_")[0]
    effect = f"At a site left out, {method} calibration lowers the Brier score by {percent(gain)}"
    is_shown = row["change_high"] < 0 and -row["change"] > _BEYOND_LUCK * row["change_noise"]
    if is_shown and gain >= _LEAST_GAIN:
        return [
            Finding(
                Rank.LARGER_ERRORS, "Recalibrate the model.", (f"{effect}.",), -float(row["change"])
            )
        ]
    if is_shown or gain < _LEAST_GAIN:
        headline, doubt = "Recalibrating is optional.", ", which is too little to matter"
    else:
        headline, doubt = "Recalibration may help.", " on average, but that could be chance"
    return [Finding(Rank.DOUBT, headline, (f"{effect}{doubt}.",))]


def of_level(report: pd.DataFrame) -> list[Finding]:
    """Nearly every site errs the same way, which no comparison between them would show."""
    level, slope = report.get("bias", report.get("observed_expected")), report["slope"].median()
    value = level.median()
    if "bias" in report:
        matters = abs(value) >= report["rmse"].median() / 4
        words = f"the predictions are {figure(abs(value))} too {'high' if value > 0 else 'low'}"
    else:
        matters = not 0.8 < value < 1.25
        words = f"there are {figure(value)} events for each one predicted"
    if not (matters and _is_off_nearly_everywhere(report, level.name)):
        if 0.7 < slope < 1 / 0.7 or not _is_off_nearly_everywhere(report, "slope"):
            return []
        how = "extreme" if slope < 1 else "cautious"
        words = f"the predictions are too {how} (calibration slope {slope:z.2f}, where 1 is right)"
    detail = f"It errs the same way nearly everywhere: at the median site {words}."
    return [Finding(Rank.LARGER_ERRORS, "Recalibrate the model.", (detail,))]


def _is_off_nearly_everywhere(report: pd.DataFrame, measure: str) -> bool:
    ideal = 0 if measure == "bias" else 1
    sides = report[f"{measure}_low"] > ideal, report[f"{measure}_high"] < ideal
    return bool(max(map(np.mean, sides)) > 0.75)


def of_shortcuts(table: pd.DataFrame) -> list[Finding]:
    shortcuts, suspects = (table[table["verdict"] == each] for each in ("shortcut", "suspect"))
    if len(shortcuts):
        first = shortcuts.iloc[0]
        detail = (
            f"The accuracy is {percent(first['accuracy_holds'])} where "
            f"{'it' if len(shortcuts) == 1 else 'the first'} agrees with the outcome and "
            f"{percent(first['accuracy_fails'])} where it does not, and how often it agrees "
            "changes between sites."
        )
        count = "a shortcut" if len(shortcuts) == 1 else f"{len(shortcuts)} shortcuts"
        names = listed(_cue(cue) for _, cue in shortcuts.iterrows())
        return [Finding(Rank.SHORTCUT, f"The model leans on {count}: {names}.", (detail,))]
    if len(suspects):
        names = listed((_cue(cue) for _, cue in suspects.iterrows()), 2)
        detail = f"The model leans on {names}, which nothing here shows to be unstable."
        return [Finding(Rank.SOUND, "No shortcut was found.", (detail,))]
    return [Finding(Rank.SOUND, "No shortcut was found.")]


def _cue(cue: pd.Series) -> str:
    return '"' + printable(cue["description"]) + '"'


def in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.rank, -np.nan_to_num(finding.cost)))


def of_missing_parts(reasons: dict[str, str]) -> list[Finding]:
    """A new site that could not be read changes what every other finding is about."""
    findings = []
    for part, reason in reasons.items():
        if part == "New site":
            details = printable(reason), "The other findings are for an unknown next site."
            findings.append(
                Finding(Rank.NEW_SITE, "The new site's rows could not be scored.", details)
            )
        else:
            findings.append(
                Finding(Rank.NOT_COMPUTED, f"{part}: not computed.", (printable(reason),))
            )
    return findings
