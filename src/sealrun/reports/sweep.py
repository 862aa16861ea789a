"""The page of a sweep, or of a CSV file of runs: ranking, heat maps, response curves and paired differences."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from sealrun.plans.difference import flatten
from sealrun.reports.charts import Estimate, Series, heat_map, interval_chart, line_chart
from sealrun.reports.curves import mean_curves, read_curves, stride
from sealrun.reports.overlay import MOST_NAMED, Line, overlay
from sealrun.reports.overview_table import unlike
from sealrun.reports.page import (
    Block,
    code,
    duration,
    facts,
    folded,
    interval,
    notice,
    page,
    paragraph,
    section,
    side_by_side,
    table,
    tiles,
)
from sealrun.reports.settings import short_names
from sealrun.reports.yardsticks import Measured, yardsticks
from sealrun.runs import layout
from sealrun.storage import Json
from sealrun.sweeps.audit import Findings
from sealrun.sweeps.frozen import Sweep
from sealrun.sweeps.records import SettingsKey, describe, settings_key, spell, value_key, values_of
from sealrun.sweeps.results import summarise, summarise_file
from sealrun.sweeps.status import Run
from sealrun.sweeps.wording import conclusion

_MOST_MAPS = 6
_FIRST = 20
_MOST_CURVES = 50
_LINES_A_RUN = 1000
_Runs = dict[SettingsKey, list[Run]]
"""The runs of each setting that passed the audit."""


def sweep_page(sweep: Sweep, found: Findings) -> str:
    summary = summarise(sweep, found)
    failures = [[failure.check, failure.run, failure.message] for failure in found.failures]
    sound: _Runs = {}
    for run, record in zip(found.runs, found.records, strict=True):
        if record.value is not None:
            sound.setdefault(settings_key(record.settings), []).append(run)
    if failures:
        verdict = notice(
            f"The audit failed. Failures, listed below: {len(failures):,}. Their runs are left out.", "bad"
        )
    else:
        verdict = notice("The audit passed: every run is complete, sealed, and as it was frozen.", "good")
    return page(
        "Sweep",
        sweep.root.name,
        _headline(summary, duration(sum(run.result.seconds for run in found.runs if run.result))),
        verdict,
        *_ranking(
            summary,
            section("The winner's runs", _winners(summary, sound)),
            section("Curves", *_curves(sweep, summary, sound)),
        ),
        section("Failures", table(["Check", "Run", "What was found"], failures)),
        section("Provenance", *_provenance(sweep, summary, found)),
    )


def file_page(path: Path, metric: str | None, goal: str | None) -> str:
    summary = summarise_file(path, metric, goal)
    return page(
        "Sweep",
        path.name,
        _headline(summary, None),
        notice("These results are taken on record from a CSV file. No run was checked."),
        *_ranking(summary),
        section("Provenance", facts({"File": str(path), "SHA-256": code(summary["sha256"])})),
    )


def varying_keys(groups: list[Json]) -> list[str]:
    return [key for key in groups[0]["settings"] if len(_values(key, groups)) > 1]


def short_labels(groups: list[Json]) -> list[str]:
    """Each group's settings, but only those that vary."""
    keys = varying_keys(groups) or list(groups[0]["settings"])
    names = dict(zip(short_names(keys), keys, strict=True))
    return [describe({name: group["settings"][key] for name, key in names.items()}) for group in groups]


def _headline(summary: Json, time: str | None) -> Block:
    groups, winner = summary["groups"], summary["winner"]
    with_value, without = (sum(len(group[key]) for group in groups) for key in ("values", "without_value"))
    return tiles(
        {
            f"Best mean {summary['metric']}": winner and winner["mean"],
            "Its deviation over seeds": winner and winner["std"],
            "Settings": len(groups),
            "Runs with a result": f"{with_value:,} of {with_value + without:,}",
            "Training time": time,
        }
    )


def _ranking(summary: Json, *of_runs: Block) -> Iterator[Block]:
    """`of_runs` are the sections that a file of results cannot have."""
    groups, metric = summary["groups"], summary["metric"]
    ranked = [group for group in groups if group["rank"]]
    yield notice(conclusion(summary), "warning" if summary["undecided"] or not ranked else "good")
    yield from map(notice, summary["warnings"])
    names = short_names(groups[0]["settings"])
    header = ["Rank", *names, "Seeds", metric, "Deviation", "Difference", "95% interval", "Verdict"]
    rows = (
        [
            group["rank"],
            *map(spell, group["settings"].values()),
            group["seeds"],
            group["mean"],
            group["std"],
            group["difference"],
            interval(group["low"], group["high"]),
            group["verdict"],
        ]
        for group in groups
    )
    first = table(header, itertools.islice(rows, _FIRST))
    yield section("Ranking", first, folded(f"The other {len(groups) - _FIRST:,} settings", table(header, rows)))
    yield from of_runs
    if ranked:
        yield section("Heat maps", *_heat_maps(groups, ranked, metric))
        yield section("Response curves", *_response_curves(groups, ranked, metric))
        yield section("Paired differences", *_differences(ranked, metric, "confirmation" in summary))


def _winners(summary: Json, sound: _Runs) -> Block:
    metric, winner = summary["metric"], summary["winner"]
    rows = (
        [code(str(run.folder)), str(run.cell.seed), run.metric(metric), (run.folder / layout.MODEL).is_dir()]
        for run in (sound[settings_key(winner["settings"])] if winner else [])
    )
    return table(["Folder", "Seed", metric, "Holds a model"], rows)


def _curves(sweep: Sweep, summary: Json, sound: _Runs) -> Iterator[Block]:
    labelled = zip(short_labels(summary["groups"]), summary["groups"], strict=True)
    ranked = {label: sound[settings_key(group["settings"])] for label, group in labelled if group["rank"]}
    settings = []
    for label, runs in itertools.islice(ranked.items(), _MOST_CURVES):
        plan = sweep.plan(runs[0].cell)
        every = stride(plan, min(run.result.steps for run in runs if run.result), _LINES_A_RUN)
        settings.append(Measured(label, plan, mean_curves([read_curves(run.folder, every) for run in runs])))
    found = yardsticks(settings)
    if settings:
        best = f" The best {MOST_NAMED} settings have a colour." if len(settings) > MOST_NAMED else ""
        drawn = f" The best {_MOST_CURVES} are drawn." if len(ranked) > _MOST_CURVES else ""
        yield paragraph(f"Each line is the mean over a setting's seeds, as far as all of them went.{drawn}{best}")
        yield notice(caution) if (caution := unlike(found.legend)) else None
        yield from overlay(
            [Line(each.name, each.curves, own) for each, own in zip(settings, found.letters, strict=True)]
        )


def _values(key: str, groups: list[Json]) -> list[object]:
    return values_of(key, (group["settings"] for group in groups))


def _place(key: str, group: Json, values: list[object]) -> int:
    return list(map(value_key, values)).index(value_key(group["settings"][key]))


def _heat_maps(groups: list[Json], ranked: list[Json], metric: str) -> Iterator[Block]:
    keys = varying_keys(groups)
    maps = []
    for down, across in itertools.islice(itertools.combinations(keys, 2), _MOST_MAPS):
        rows, columns = _values(down, groups), _values(across, groups)
        # The best comes last, and so stays.
        cells = {(_place(down, group, rows), _place(across, group, columns)): group["mean"] for group in ranked[::-1]}
        title = "{} (down) and {} (across)".format(*short_names([down, across]))
        maps.append(heat_map(title, list(map(spell, rows)), list(map(spell, columns)), cells, ranked[0]["mean"]))
    if maps:
        best = ", at the best of the other settings" if len(keys) > 2 else ""
        yield paragraph(f"Mean {metric}{best}. Darker is better, and the winner is outlined.")
        yield side_by_side(*maps)


def _response_curves(groups: list[Json], ranked: list[Json], metric: str) -> Iterator[Block]:
    keys, charts = varying_keys(groups), []
    for key in keys:
        best = {value_key(group["settings"][key]): group for group in ranked[::-1]}
        line = [best[value] for value in sorted(best)]
        seeds = [[run["value"] for run in group["values"]] for group in line]
        means = Series(
            "mean", range(len(line)), [g["mean"] for g in line], list(map(min, seeds)), list(map(max, seeds))
        )
        each = Series(
            "one seed", [x for x, runs in enumerate(seeds) for _ in runs], [*itertools.chain(*seeds)], joined=False
        )
        ticks = [spell(group["settings"][key]) for group in line]
        charts += [line_chart(f"{metric} by {key}", key, [means, each], ticks=ticks)] if len(line) > 1 else []
    if charts:
        others = "Each value is shown at the best of the other settings. " if len(keys) > 1 else ""
        yield paragraph(f"{others}The band spans the seeds.")
        yield side_by_side(*charts)


def _differences(ranked: list[Json], metric: str, confirms: bool) -> Iterator[Block]:
    estimates = [
        Estimate(label, group["difference"], group["low"], group["high"])
        for label, group in zip(short_labels(ranked), ranked, strict=True)
        if group["difference"] is not None
    ]
    if estimates:
        bias = "The seeds are new." if confirms else "The winner was picked on these seeds, which flatters it."
        yield paragraph(f"Seed by seed, with 95% intervals. Grey means too few seeds to tell. {bias}")
        shown = f" (the best {_FIRST} of {len(estimates):,})" if len(estimates) > _FIRST else ""
        title = f"Each setting minus the {'earlier winner' if confirms else 'winner'}{shown}"
        yield interval_chart(title, metric, estimates[:_FIRST])


def _provenance(sweep: Sweep, summary: Json, found: Findings) -> Iterator[Block]:
    protocol, environment = sweep.protocol, dict(sweep.manifest.environment)
    jobs = [launch.job_id for launch in found.accounts.launches if launch.job_id]
    yield facts(
        {
            "Sweep id": code(summary["sweep_id"]),
            "Confirms the sweep": code(protocol.confirms),
            "Sealrun's source": code(environment.pop("sealrun_source", None)),
            "Libraries": ", ".join(f"{name} {version}" for name, version in environment.items()),
            "Selects by": f"{protocol.metric} ({protocol.goal})",
            "Seeds": ", ".join(map(str, protocol.seeds)),
            "Slurm arrays": ", ".join(jobs) or None,
            **{name.replace("_", " ").capitalize(): date for name, date in summary["dates"].items()},
        }
    )
    yield folded("The recipe that all runs share", facts({k: spell(v) for k, v in flatten(protocol.recipe).items()}))
    rows = []
    for run, record in zip(found.runs, found.records, strict=True):
        settings, time = map(spell, record.settings.values()), duration(run.result.seconds) if run.result else None
        rows.append([run.cell.name, *settings, record.value, record.note or run.state, time])
    header = ["Run", *short_names(sweep.cells[0].settings), protocol.metric, "Status", "Time"]
    yield folded("Every run", table(header, rows))
