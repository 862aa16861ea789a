"""A learner's page."""

from collections import Counter
from pathlib import Path

from sealrun.errors import needs_extra
from sealrun.learner.home import is_learner
from sealrun.reports.charts import Estimate, Series, interval_chart, line_chart
from sealrun.reports.page import Block, code, duration, folded, interval, notice, page, paragraph, section, table, tiles
from sealrun.storage import Json

__all__ = ["is_learner", "learner_page"]
_REFUSALS_SHOWN = 20


def learner_page(path: Path) -> tuple[str, Path]:
    """The HTML, and the learner's home."""
    with needs_extra("learner", "A learner's report"):
        from sealrun.learner.status import learner_status

    status = learner_status(path)
    home, champion, rounds = Path(status["home"]), status["champion"], status["rounds"]
    figures = {
        "Champion": f"round {champion['round']}" if champion else "none yet",
        "Test score": champion and champion["scores"]["test"]["score"],
        "Rows behind it": champion and champion["rows"],
        "Decisions": status["risk"]["decisions"],
        "Risk of a false promotion": f"up to {status['risk']['false_promotion']:.1%}",
        "Reserve": status["rows"]["reserve"],
    }
    moves = ([move["version"], move["action"], move["round"], move["time"]] for move in status["pointer"])
    ticks = ([tick["tick"], tick["time"], tick["kind"], tick["reason"]] for tick in status["ticks"])
    html = page(
        "learner",
        home.name,
        *_notices(status),
        tiles(figures),
        section("Score by round", *_scores(rounds)),
        section("Decisions", *_decisions([round for round in rounds if round["decision"]])),
        section("Monitor", _monitors([round for round in rounds if round["monitor"]])),
        section("Rows behind the champion", _behind(champion) if champion else None),
        section("All rows", *_rows(status)),
        section("Pointer", table(["Version", "Action", "Champion of round", "Time"], moves)),
        section("Receipts", *map(_receipts, rounds)),
        section("Latest ticks", table(["Tick", "Time", "Kind", "Reason"], ticks)),
    )
    return html, home


def _notices(status: Json) -> list[Block]:
    blocks: list[Block] = []
    if status["awaiting_approval"]:
        blocks.append(notice(f"Round {status['awaiting_approval']} waits for `sealrun learner approve`."))
    for round in status["rounds"][-1:]:
        failed = [receipt for receipt in round["receipts"] if receipt["outcome"] == "failed"]
        blocks += [notice(f"{round['id']}: {each['step']} failed. {each['problem']}", "bad") for each in failed]
        blocks += [notice(f"A drop: {round['verdict']}.", "bad")] if round["outcome"] == "dropped" else []
    for tick in status["ticks"][-1:]:
        blocks += map(notice, tick["privacy"]["closed"] + tick["privacy"]["warnings"])
    return blocks


def _scores(rounds: list[Json]) -> list[Block]:
    models = [round for round in rounds if round["kind"] != "monitor" and round["verdict"]]

    def series(label: str, part: str, chosen: list[Json], *, joined: bool = True) -> Series:
        points = [(round["round"], round["scores"][part]) for round in chosen if part in round["scores"]]
        y, low, high = ([scores[key] for _, scores in points] for key in ("score", "low", "high"))
        banded = joined and None not in low
        return Series(label, [x for x, _ in points], y, low if banded else None, high if banded else None, joined)

    champions = [round for round in models if round["outcome"] in ("established", "promoted")]
    lines = [series(f"{part}, champions", part, champions) for part in ("test", "sanity")]
    lines.append(series("test, not promoted", "test", [each for each in models if each not in champions], joined=False))
    parts = ("dev", "test", "sanity", "fresh")
    cells = (
        [round["id"], round["round"], _outcome(round), (round["selected"] or {}).get("candidate")]
        + [round["scores"].get(part, {}).get("score") for part in parts]
        for round in rounds
    )
    header = ["Id", "Round", "Outcome", "Candidate", *map(str.capitalize, parts)]
    return [line_chart("Scores on the frozen sets, with 95% intervals", "round", lines), table(header, cells)]


def _decisions(rounds: list[Json]) -> list[Block]:
    pairs = [(round, round["decision"]) for round in rounds]
    gains = [
        Estimate(f"round {round['round']}: {_outcome(round)}", found["gain"], found["low"], found["high"])
        for round, found in pairs
    ]
    cells = (
        [
            round["round"],
            *(found[key] for key in ("rows", "candidate", "champion", "gain")),
            interval(found["low"], found["high"]),
            found["p_value"],
            _outcome(round),
            round["verdict"] or found["reason"],
        ]
        for round, found in pairs
    )
    header = ["Round", "Fresh rows", "Candidate", "Champion", "Gain", "95% interval", "p", "Outcome", "Reason"]
    return [interval_chart("Gain on the fresh holdout", "candidate − champion", gains), table(header, cells)]


def _monitors(rounds: list[Json]) -> Block:
    cells = (
        [
            round["id"],
            *(round["monitor"][key] for key in ("rows", "score", "test_score", "change")),
            interval(round["monitor"]["low"], round["monitor"]["high"]),
            round["outcome"],
        ]
        for round in rounds
    )
    return table(["Id", "Fresh rows", "Score", "Test score", "Change", "95% interval", "Outcome"], cells)


def _behind(champion: Json) -> Block:
    keys = ("batch", "origin", "model_labelled", "rows", "withdrawn")
    cells = ([batch[key] for key in keys] for batch in champion["batches"])
    found = table(["Batch", "Origin", "Model-labelled", "Rows", "Withdrawn"], cells)
    return found or paragraph(champion["problem"] or "None: the champion is the base model.")


def _rows(status: Json) -> list[Block]:
    parts = ("train", "reserve", "dev", "test", "sanity", "fresh", "refused")
    cells = (
        [batch[key] for key in ("batch", "origin", "model_labelled")]
        + [batch["parts"].get(part, 0) for part in parts]
        + [batch["withdrawn"], batch["source"]]
        for batch in status["batches"]
    )
    header = ["Batch", "Origin", "Model-labelled", *map(str.capitalize, parts), "Withdrawn", "Source"]
    reasons = Counter(refusal["reason"] for refusal in status["refusals"]).most_common(_REFUSALS_SHOWN)
    return [table(header, cells), folded("The commonest reasons for a refusal", table(["Reason", "Rows"], reasons))]


def _receipts(round: Json) -> Block:
    cells = (
        [
            each["step"],
            _outcome(each),
            duration(each["seconds"]),
            each["tokens"],
            code(each["hash"][:12]),
            each["problem"],
        ]
        for each in round["receipts"]
    )
    receipts = table(["Step", "Outcome", "Time", "Tokens", "Receipt", "Problem"], cells)
    return folded(f"{round['id']}: {_outcome(round)}", paragraph(round["reason"]), receipts)


def _outcome(found: Json) -> str:
    return str(found["outcome"]).replace("_", " ")
