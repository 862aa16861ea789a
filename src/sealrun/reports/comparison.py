"""The page of a comparison of two sweeps."""

from pathlib import Path

from sealrun.errors import InputError
from sealrun.reports.charts import Estimate, interval_chart
from sealrun.reports.page import code, folded, interval, notice, page, paragraph, section, table, tiles
from sealrun.reports.settings import short_names
from sealrun.reports.sweep import short_labels
from sealrun.storage import Json, read_json
from sealrun.sweeps.frozen import FORMAT
from sealrun.sweeps.records import TOO_FEW, describe, spell
from sealrun.sweeps.wording import overall_verdict


def comparison_page(path: Path) -> str:
    try:
        return _page(read_json(path, newest_format=FORMAT))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path} is not as `sealrun sweep compare` writes it. Run that again.") from error


def _page(comparison: Json) -> str:
    groups, overall, metric = comparison["groups"], comparison["overall"], comparison["metric"]
    labelled = [("Overall", overall), *zip(short_labels(groups), groups, strict=True)]
    estimates = [Estimate(label, group["difference"], group["low"], group["high"]) for label, group in labelled]
    header = [
        *short_names(groups[0]["settings"]),
        "Seeds",
        "A",
        "B",
        "A − B",
        "Paired deviation",
        "95% interval",
        "Verdict",
    ]
    rows = (
        [
            *map(spell, group["settings"].values()),
            *map(group.get, ("seeds", "mean_a", "mean_b", "difference", "paired_std")),
            interval(group["low"], group["high"]),
            group["verdict"],
        ]
        for group in groups
    )
    sides = {name.upper(): comparison[name] for name in "ab"}
    evidence = ([name, side["path"], *side["evidence"].values(), code(side["sha256"])] for name, side in sides.items())
    unmatched = [
        [run["side"].upper(), describe(run["settings"]), str(run["seed"]), run["reason"]]
        for run in comparison["unmatched"]
    ]
    return page(
        "Comparison",
        " against ".join(f"{Path(side['path']).name} ({name})" for name, side in sides.items()),
        tiles(
            {
                f"Mean {metric} of A": overall["mean_a"],
                f"Mean {metric} of B": overall["mean_b"],
                "A − B": overall["difference"],
                "Pairs": comparison["pairs"],
                "Runs without a pair": len(unmatched),
            }
        ),
        notice(overall_verdict(comparison), "warning" if overall["verdict"] == TOO_FEW else "good"),
        section(
            "Paired differences",
            paragraph("Seed by seed, with 95% intervals. Grey means too few seeds to tell."),
            interval_chart("A minus B", metric, estimates),
            table(header, rows),
        ),
        section(
            "Evidence",
            table(["Side", "Path", *map(str.capitalize, sides["A"]["evidence"]), "Id or SHA-256"], evidence),
            *(paragraph(f"Varied: {change}") for change in comparison["varied"]),
            folded("Runs without a pair", table(["Side", "Settings", "Seed", "Why"], unmatched)),
        ),
    )
