"""How the sweep commands' results read in a terminal."""

import shlex
from collections.abc import Iterator

from sealrun.cli.output import SHOWN, more, table
from sealrun.storage import Json
from sealrun.sweeps.records import describe, spell
from sealrun.sweeps.wording import conclusion, overall_verdict


def planned(plan: Json) -> Iterator[str]:
    runs = plan["runs"]
    rows = ([run["run"], *map(spell, run["settings"].values()), run["plan_id"][:12]] for run in runs[:SHOWN])
    yield from table(["run", *runs[0]["settings"], "plan"], rows)
    yield from more(runs)
    yield f"\n{len(runs):,} runs with {plan['total_updates']:,} updates in all, in {plan['sweep']}."
    yield from (f"note: {note}" for note in plan["notes"])


def submitted(result: Json) -> Iterator[str]:
    if result["job_ids"]:
        yield f"Submitted {result['submitted']:,} runs as the Slurm array {', '.join(result['job_ids'])}."
    else:
        yield f"Nothing is left to submit: {_counts(result)}."
    yield from (f"warning: {note}" for note in result["notes"])
    yield f"Follow them with: {_command('status', result)}\nWhen they have ended: {_command('audit', result)}"


def status(result: Json) -> Iterator[str]:
    yield f"{result['sweep']}: {_counts(result)}"
    troubled = [run for run in result["runs"] if run["error"]]
    for run in troubled[:SHOWN]:
        yield f"  {run['run']} ({describe(run['settings'])}) {run['status']}: {run['error'].splitlines()[0]}"
    yield from more(troubled)
    if result["winner"]:
        yield "\nSo far, and not audited:"
        yield from ranking(result)
    if result["status"] != "running":
        yield f"\nNext: {_command('audit' if result['status'] == 'completed' else 'run', result)}"


def audit(result: Json) -> Iterator[str]:
    yield from ranking(result)
    if folders := result["winner_runs"]:
        yield "\n  ".join(["The runs of the best setting:", *folders[:SHOWN], *more(folders)])
    if result["undecided"] and "confirmation" not in result:
        yield f"To run the best settings on new seeds, free of the bias of picking them: {_command('confirm', result)}"
    if failures := result["failures"]:
        yield f"\nThe audit FAILED ({_counts(result)}). Runs that failed a check are left out of the ranking."
        yield from (f"  {failure['text']}" for failure in failures)
        if {failure["check"] for failure in failures} - {"diverged", "frozen", "grid"}:
            yield f"To redo a run, move its folder out of runs/. Then, or to go on: {_command('run', result)}"
    else:
        yield f"\nThe audit passed: {_counts(result)}, as frozen."
    yield f"Wrote runs.csv, summary.csv and results.json in {result['sweep']}/audit."


def ranking(result: Json) -> Iterator[str]:
    groups = result["groups"]
    rows = (
        [
            group["rank"] or "-",
            *map(spell, group["settings"].values()),
            group["seeds"],
            _number(group["mean"]),
            _number(group["std"], ".3g"),
            *_difference(group),
        ]
        for group in groups[:SHOWN]
    )
    header = ["rank", *groups[0]["settings"], "seeds", result["metric"], "std", "difference", "95% interval", ""]
    yield from table(header, rows)
    yield from more(groups)
    yield "\n" + conclusion(result)
    yield from (f"warning: {warning}" for warning in result["warnings"])


def comparison(result: Json) -> Iterator[str]:
    for side in "ab":
        evidence = "; ".join(f"{kind} {basis}" for kind, basis in result[side]["evidence"].items())
        yield f"{side.upper()}: {result[side]['path']} ({evidence})"
    yield from (f"varied: {change}" for change in result["varied"][:SHOWN])
    groups, unmatched = result["groups"], result["unmatched"]
    rows = (
        [
            *map(spell, group["settings"].values()),
            group["seeds"],
            _number(group["mean_a"]),
            _number(group["mean_b"]),
            _number(group["paired_std"], ".3g"),
            *_difference(group),
        ]
        for group in groups
    )
    yield ""
    yield from table([*groups[0]["settings"], "seeds", "A", "B", "paired std", "A - B", "95% interval", ""], rows)
    if unmatched:
        yield f"\nRuns without a pair: {len(unmatched):,}"
        for run in unmatched[:SHOWN]:
            yield f"  {run['side'].upper()}: {describe(run['settings'])}, seed {run['seed']}: {run['reason']}"
        yield from more(unmatched)
    yield "\n" + overall_verdict(result)
    yield f"Wrote {', '.join(result['files'])}."


def _difference(group: Json) -> list[str]:
    interval = "" if group["low"] is None else f"{group['low']:+.3g} to {group['high']:+.3g}"
    return [_number(group["difference"], "+.3g"), interval, group["verdict"]]


def _number(value: float | None, style: str = ".5g") -> str:
    return "" if value is None else format(value, style)


def _counts(result: Json) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in result["counts"].items())


def _command(name: str, result: Json) -> str:
    return f"sealrun sweep {name} {shlex.quote(result['sweep'])}"
