"""Ranks the settings of a sweep, and says how much of the ranking its seeds can bear."""

from collections.abc import Iterator
from typing import Literal

from sealrun.scoring.statistics import mean, sample_std
from sealrun.storage import Json
from sealrun.sweeps.records import TOO_FEW, Record, by_settings, paired, settings_key, spell, value_key, values_of

Goal = Literal["min", "max"]


def rank(records: list[Record], metric: str, goal: Goal, *, favourite: Json | None = None) -> Json:
    """Each setting's mean, and its difference from the winner, paired by seed.

    `favourite` is a setting that won before these runs were made. The differences are then taken from it.
    """
    groups = [_group(runs) for runs in by_settings(records)]
    sign = 1 if goal == "min" else -1
    # A setting that lost a run has no rank: the mean of its survivors would flatter it.
    ranked = sorted((group for group in groups if not group["without_value"]), key=lambda group: sign * group["mean"])
    for place, group in enumerate(ranked, 1):
        group["rank"] = place
    chosen = [
        group for group in ranked if favourite is None or settings_key(group["settings"]) == settings_key(favourite)
    ]
    for group in ranked if chosen else ():
        if group is chosen[0]:
            group["verdict"] = "winner" if favourite is None else "earlier winner"
        else:
            group |= _difference(group, chosen[0], goal)
    winner = {key: ranked[0][key] for key in ("settings", "mean", "std", "seeds")} if ranked else None
    ranking = {
        "metric": metric,
        "goal": goal,
        "winner": winner,
        "groups": ranked + [group for group in groups if group["without_value"]],
        "undecided": sum(group["verdict"] == TOO_FEW for group in ranked),
        "warnings": list(_edges(winner["settings"], groups)) if winner and favourite is None else [],
    }
    if favourite is not None:
        ranking["confirmation"] = {"settings": favourite, "verdict": _confirmation(groups)}
    return ranking


def _group(runs: list[Record]) -> Json:
    values = {run.seed: run.value for run in runs if run.value is not None}
    return {
        "rank": None,
        "settings": runs[0].settings,
        "seeds": len(values),
        "mean": mean(list(values.values())) if values else None,
        "std": sample_std(list(values.values())),
        **dict.fromkeys(("difference", "paired_std", "low", "high")),
        "verdict": "not ranked",
        "values": [{"seed": seed, "value": value} for seed, value in values.items()],
        "without_value": [{"seed": run.seed, "reason": run.note} for run in runs if run.value is None],
    }


def _difference(group: Json, best: Json, goal: Goal) -> Json:
    theirs = {run["seed"]: run["value"] for run in best["values"]}
    differences = [run["value"] - theirs[run["seed"]] for run in group["values"] if run["seed"] in theirs]
    above, below = ("worse", "better") if goal == "min" else ("better", "worse")
    return paired(differences, above=above, below=below) if differences else {"verdict": TOO_FEW}


def _confirmation(groups: list[Json]) -> str:
    verdicts = {group["verdict"] for group in groups}
    if "better" in verdicts:
        return "overturned"
    if "not ranked" in verdicts:
        return "incomplete"
    return TOO_FEW if TOO_FEW in verdicts else "confirmed"


def _edges(winner: Json, groups: list[Json]) -> Iterator[str]:
    for key, value in winner.items():
        numbers = [each for each in values_of(key, (group["settings"] for group in groups)) if value_key(each)[0] == 0]
        # No setting of a recipe goes below zero, so there is nothing to try beyond it.
        if len(numbers) > 1 and value and value in (numbers[0], numbers[-1]):
            side, way = ("smallest", "below") if value == numbers[0] else ("largest", "above")
            yield f"The winner lies on the grid's edge: {spell(value)} is the {side} {key} tried. Try values {way} it."
