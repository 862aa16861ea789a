"""What a held-out metric was measured with. Two values can be compared only if that is the same."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase

from sealrun.errors import counted
from sealrun.plans.plan import Plan
from sealrun.reports.curves import Curves, held_out_measures, last
from sealrun.storage import hash_value


@dataclass(frozen=True)
class Measured:
    name: str
    plan: Plan | None
    curves: Curves


@dataclass(frozen=True)
class Yardsticks:
    letters: list[dict[str, str]]
    """For each run, a letter for each metric that the runs did not all measure alike."""
    legend: dict[str, str]


@dataclass(frozen=True)
class _Yardstick:
    rows: str
    how: str


def yardsticks(runs: Sequence[Measured]) -> Yardsticks:
    by_metric: dict[str, dict[int, _Yardstick]] = defaultdict(dict)
    for place, run in enumerate(runs):
        for name in held_out_measures(run.curves):
            by_metric[name][place] = _Yardstick(_rows(run), _how(run, name))
    found = Yardsticks([{} for _ in runs], {})
    letters: dict[_Yardstick, str] = {}
    for name, used in by_metric.items():
        if len(distinct := set(used.values())) == 1:
            continue
        rows_tell = len({each.rows for each in distinct}) == len(distinct)
        for place, each in used.items():
            each = replace(each, how="") if rows_tell else each
            found.letters[place][name] = letter = letters.setdefault(each, _letter(len(letters)))
            found.legend.setdefault(letter, ", ".join(filter(None, [each.rows + _files(runs[place]), each.how])))
    return found


def _rows(run: Measured) -> str:
    if not (run.plan and (pin := run.plan.evaluation)):
        return f"the rows of {run.name}, which no plan records"
    rows, cut = last(run.curves, "eval_rows") or pin.rows, last(run.curves, "eval_rows_truncated")  # by data.overlong
    return f"{counted(int(rows), 'row')} ({f'{cut:,} cut, ' if cut else ''}hash {pin.sha256[:12]})"


def _files(run: Measured) -> str:
    files = list(run.plan.evaluation.files) if run.plan and run.plan.evaluation else []
    return f" from {Path(files[0]).name}" + (f" and {len(files) - 1:,} more" if files[1:] else "") if files else ""


def _how(run: Measured, metric: str) -> str:
    """A loss is a mean over tokens, so it depends on the tokenizer. Anything else depends on who scored it."""
    if metric.endswith("loss"):
        tokens = last(run.curves, "eval_tokens")
        return f"as {counted(int(tokens), 'token')}" if tokens else ""
    definition = run.plan.definition if run.plan else {}
    scorer = definition.get("evaluation", {}).get("scorer")
    if not (scorers := [scorer] if scorer else definition.get("rewards")):
        return ""
    return f"scored by {' and '.join(each['function'] for each in scorers)} (hash {hash_value(scorers)[:12]})"


def _letter(place: int) -> str:
    rounds, place = divmod(place, len(ascii_uppercase))
    return ascii_uppercase[place] + (str(rounds + 1) if rounds else "")
