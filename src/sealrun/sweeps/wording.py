"""The sentences that sum up a ranking and a comparison, the same in the terminal and on a page."""

from sealrun.errors import counted
from sealrun.storage import Json
from sealrun.sweeps.records import TOO_FEW, describe

_CONFIRMATIONS = {
    "confirmed": "The new seeds confirm the earlier winner, {}: every other setting is worse.",
    "overturned": "The new seeds overturn the earlier winner, {}: another setting is better.",
    "incomplete": "Some runs have no result, so the earlier winner, {}, is not confirmed.",
    TOO_FEW: f"The earlier winner, {{}}, is neither confirmed nor overturned: {TOO_FEW}.",
}


def conclusion(ranking: Json) -> str:
    if (winner := ranking["winner"]) is None:
        return "There is no winner: no setting has a result for each of its seeds."
    if confirmation := ranking.get("confirmation"):
        return _CONFIRMATIONS[confirmation["verdict"]].format(describe(confirmation["settings"]))
    others, undecided = sum(bool(group["rank"]) for group in ranking["groups"]) - 1, ranking["undecided"]
    text = f"Winner: {describe(winner['settings'])}, with a mean {ranking['metric']} of {winner['mean']:.5g}"
    text += f" over {counted(winner['seeds'], 'seed')}."
    if undecided:
        return f"{text}\nAgainst {undecided:,} of the {counted(others, 'other setting')}: {TOO_FEW}."
    return f"{text}\nEvery other ranked setting is worse on these seeds." if others else text


def overall_verdict(comparison: Json) -> str:
    overall = comparison["overall"]
    interval = "" if overall["low"] is None else f" (95% interval {overall['low']:+.3g} to {overall['high']:+.3g})"
    lost = comparison["without_result"]
    caution = f"\nThis leaves out the runs that gave no result: {lost['a']:,} of A and {lost['b']:,} of B."
    return (
        f"Overall: {overall['verdict']}. A − B in {comparison['metric']} is {overall['difference']:+.3g}{interval}, "
        f"over {counted(overall['settings'], 'setting')} and {counted(overall['seeds'], 'seed')}.\n"
        f"A's mean is the lower in {overall['a_lower_in']:,} and the higher in {overall['a_higher_in']:,} "
        f"of {counted(len(comparison['groups']), 'setting')}."
    ) + (caution if any(lost.values()) else "")
