"""A learner's page."""

from collections import Counter
from pathlib import Path

from sealrun.errors import counted, needs_extra
from sealrun.reports.charts import Estimate, Series, interval_chart, line_chart
from sealrun.reports.page import Block, code, duration, folded, interval, notice, page, paragraph, section, table, tiles

with needs_extra("learner", "A learner's report"):
    from sealrun.learner.history import History
    from sealrun.learner.outputs import Judgement, Monitored
    from sealrun.learner.promotion import accumulated_risk
    from sealrun.learner.records import Round
    from sealrun.learner.status import Status, read_status

_REFUSALS_SHOWN = 20


def learner_page(path: Path) -> tuple[str, Path]:
    """The HTML, and the learner's home."""
    status = read_status(path)
    history, champion = status.history, status.history.champion
    figures = {
        "Champion": f"round {champion.number}" if champion else "none yet",
        "Test score": champion and champion.scores["test"].score,
        "Rows behind it": status.behind.total() if champion and not status.problem else None,
        "Decisions": len(history.decisions),
        "Risk of a false promotion": f"up to {accumulated_risk(history.decisions):.1%}",
        "Reserve": status.rows["reserve"],
    }
    moves = ([move.version, move.action, move.round, move.time] for move in history.moves)
    ticks = ([tick.tick, tick.time, tick.kind, tick.reason] for tick in status.ticks)
    html = page(
        "learner",
        status.home.name,
        *_notices(status),
        tiles(figures),
        section("Score by round", *_scores(history)),
        section("Decisions", *_decisions(history)),
        section("Monitor", _monitors(history)),
        section("Rows behind the champion", _behind(status) if champion else None),
        section("All rows", *_rows(status)),
        section("Pointer", table(["Version", "Action", "Champion of round", "Time"], moves)),
        section("Receipts", *(_receipts(round, history) for round in history.rounds)),
        section("Latest ticks", table(["Tick", "Time", "Kind", "Reason"], ticks)),
    )
    return html, status.home


def _notices(status: Status) -> list[Block]:
    blocks: list[Block] = []
    if waiting := status.history.awaiting:
        blocks.append(notice(f"Round {waiting.number} waits for `sealrun learner approve`."))
    for round in status.history.rounds[-1:]:
        blocks += [notice(f"{round.id}: {each.step} failed. {each.problem}", "bad") for each in round.failures]
        if round.conclusion and round.conclusion.outcome == "dropped":
            blocks.append(notice(f"A drop: {round.conclusion.reason}.", "bad"))
        if left_out := round.screened.left_out:
            blocks.append(notice(f"{round.id} left out {counted(len(left_out), 'row')}. {round.screened.reasons[0]}"))
    for tick in status.ticks[-1:]:
        blocks += map(notice, tick.privacy.closed + tick.privacy.warnings)
    return blocks


def _scores(history: History) -> list[Block]:
    def series(label: str, part: str, rounds: list[Round], *, joined: bool = True) -> Series:
        points = [(round.number, round.scores[part]) for round in rounds if part in round.scores]
        x, y = [number for number, _ in points], [mean.score for _, mean in points]
        low = [mean.low for _, mean in points if mean.low is not None]
        high = [mean.high for _, mean in points if mean.high is not None]
        return Series(label, x, y, low, high) if joined and len(low) == len(x) else Series(label, x, y, joined=joined)

    models = [round for round in history.rounds if round.kind != "monitor" and round.conclusion]
    undone = [round for round in models if round.sequence in history.rolled_back]
    champions = [each for each in models if history.outcome(each) in ("established", "promoted") and each not in undone]
    lines = [series(f"{part}, champions", part, champions) for part in ("test", "sanity")]
    others = {"not promoted": [each for each in models if each not in champions + undone], "rolled back": undone}
    lines += [series(f"test, {label}", "test", rounds, joined=False) for label, rounds in others.items() if rounds]
    parts = ("dev", "test", "sanity", "fresh")
    cells = (
        [round.id, _number(round), _outcome(round, history), round.candidate]
        + [mean.score if mean else None for mean in map(round.scores.get, parts)]
        for round in history.rounds
    )
    header = ["Id", "Round", "Outcome", "Candidate", *map(str.capitalize, parts)]
    return [line_chart("Scores on the frozen sets, with 95% intervals", "round", lines), table(header, cells)]


def _decisions(history: History) -> list[Block]:
    gains, cells = [], []
    for round in history.rounds:
        if found := round.find("decide", Judgement):
            outcome, reason = _outcome(round, history), (round.conclusion or found).reason
            gains.append(Estimate(f"round {round.number}: {outcome}", found.gain, found.low, found.high))
            figures = [found.rows, found.candidate, found.champion, found.gain, interval(found.low, found.high)]
            cells.append([_number(round), *figures, found.p_value, found.alpha, outcome, reason])
    header = ["Round", "Fresh rows", "Candidate", "Champion", "Gain", "95% interval", "p", "Needed"]
    header += ["Outcome", "Reason"]
    return [interval_chart("Gain on the fresh holdout", "candidate − champion", gains), table(header, cells)]


def _monitors(history: History) -> Block:
    cells = (
        [round.id, each.rows, each.score, each.test_score, each.change, interval(each.low, each.high), each.outcome]
        for round in history.rounds
        if round.kind == "monitor" and (each := round.find("conclude", Monitored))
    )
    return table(["Id", "Fresh rows", "Score", "Test score", "Change", "95% interval", "Outcome"], cells)


def _behind(status: Status) -> Block:
    used = [each for each in status.batches if each.batch in status.behind]
    cells = ([each.batch, each.origin, each.model_labelled, status.behind[each.batch], each.withdrawn] for each in used)
    found = table(["Batch", "Origin", "Model-labelled", "Rows", "Withdrawn"], cells)
    return found or paragraph(status.problem or "None: the champion is the base model.")


def _rows(status: Status) -> list[Block]:
    parts = ("train", "reserve", "dev", "test", "sanity", "fresh", "refused")
    cells = (
        [batch.batch, batch.origin, batch.model_labelled]
        + [batch.parts.get(part, 0) for part in parts]
        + [batch.batch in status.aside, batch.withdrawn, batch.source]
        for batch in status.batches
    )
    header = ["Batch", "Origin", "Model-labelled", *map(str.capitalize, parts), "Set aside", "Withdrawn", "Source"]
    reasons = Counter(refusal["reason"] for refusal in status.refusals).most_common(_REFUSALS_SHOWN)
    return [table(header, cells), folded("The commonest reasons for a refusal", table(["Reason", "Rows"], reasons))]


def _receipts(round: Round, history: History) -> Block:
    cells = (
        [each.step, _words(each.outcome), duration(each.seconds), each.tokens, code(each.hash[:12]), each.problem]
        for each in round.in_order
    )
    receipts = table(["Step", "Outcome", "Time", "Tokens", "Receipt", "Problem"], cells)
    return folded(f"{round.id}: {_outcome(round, history)}", paragraph(round.reason), receipts)


def _number(round: Round) -> float | str:
    return f"{round.number}, retry of {round.retries}" if round.retries else round.number


def _outcome(round: Round, history: History) -> str:
    return _words(history.outcome(round)) + (", rolled back" if round.sequence in history.rolled_back else "")


def _words(name: str) -> str:
    return name.replace("_", " ")
