"""`sealrun learner`."""

import json
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.output import JsonFlag, SetOption, say, show, table
from sealrun.errors import PAUSED_EXIT_STATUS, InputError, counted, needs_extra
from sealrun.storage import Json

commands = typer.Typer()
learner = typer.Typer(help="Keep a model improving, and promote only on evidence.", no_args_is_help=True)
commands.add_typer(learner, name="learner")

Learner = Annotated[Path, typer.Argument(metavar="LEARNER", help="The learner file.")]
MaxSteps = Annotated[int | None, typer.Option(min=0, help="Stop after this many steps; a later tick goes on.")]
_SHOWN = 10
_SECONDS_TO_STOP = 45.0
"""A little more than a step gets to seal its training."""


@learner.callback()
def _require_extra() -> None:
    with needs_extra("learner", "A learner"):
        if find_spec("dbos") is None:
            raise ModuleNotFoundError(name="dbos")


@learner.command()
def tick(file: Learner, max_steps: MaxSteps = None, overrides: SetOption = None, as_json: JsonFlag = False) -> None:
    """Decide what is due, and work until nothing is ready. Made for cron."""
    _tick(file, max_steps, overrides, as_json, again=False)


@learner.command()
def retry(file: Learner, max_steps: MaxSteps = None, overrides: SetOption = None, as_json: JsonFlag = False) -> None:
    """Train on the last round's rows again, after a change of the recipe. It is judged on new held-out rows."""
    _tick(file, max_steps, overrides, as_json, again=True)


def _tick(file: Path, max_steps: int | None, overrides: list[str] | None, as_json: bool, *, again: bool) -> None:
    from sealrun.learner import ticking

    with _stop_on_signals(as_json) as stop:
        result = ticking.tick(file, overrides, retry=again, max_steps=max_steps, stop=stop, say=say)
    show(result, as_json, _describe_tick)
    raise typer.Exit({"failed": 1, "paused": PAUSED_EXIT_STATUS}.get(result["status"], 0))


@learner.command()
def work(
    file: Learner,
    every: Annotated[int | None, typer.Option(min=1, metavar="SECONDS", help="Also tick, this often.")] = None,
    max_steps: MaxSteps = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Work on every round that a tick opens, until stopped."""
    from sealrun.learner import ticking

    with _stop_on_signals(as_json) as stop:
        result = ticking.work(file, overrides, every=every, max_steps=max_steps, stop=stop, say=say)
    show(result, as_json, lambda result: [f"Stopped after {result['steps']:,} steps."])


@learner.command()
def add(
    file: Learner,
    rows: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="Rows, in any format of a dataset.")] = None,
    origin: Annotated[
        str | None, typer.Option(help='Default "added". With no file, generator or teacher asks that source.')
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Take in a batch of rows."""
    from sealrun.learner import commands

    with _on_signals(signal.default_int_handler):  # so that the rows that a teacher has given are kept
        result = commands.add(file, rows, origin)
    if result["problem"]:
        say(f"warning: {result['problem']}")
    show(result, as_json, _describe_batch)


@learner.command()
def withdraw(file: Learner, batch: int, as_json: JsonFlag = False) -> None:
    """Keep a batch out of all later training, for instance because its labels are wrong."""
    from sealrun.learner import commands

    line = f"Batch {batch} is withdrawn. Models that were trained on it stay as they are."
    show(commands.withdraw(file, batch), as_json, lambda _: [line])


@learner.command()
def status(file: Learner, as_json: JsonFlag = False) -> None:
    """Show the champion, each round's scores and decision, the risk so far, and the rows."""
    from sealrun.learner.status import learner_status

    show(learner_status(file), as_json, _describe_status)


@learner.command()
def approve(
    file: Learner,
    decline: Annotated[bool, typer.Option("--decline", help="Keep the champion instead.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Promote the candidate that waits for approval."""
    from sealrun.learner import commands

    show(commands.approve(file, decline=decline), as_json, lambda done: [f"Round {done['round']}: {done['outcome']}."])


@learner.command()
def rollback(
    file: Learner,
    to: Annotated[int | None, typer.Option(metavar="ROUND", help="Go to the champion of this round.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Go back to the champion before this one."""
    from sealrun.learner import commands

    show(commands.rollback(file, to), as_json, lambda done: [f"The champion is that of round {done['round']} again."])


@learner.command("serve-check")
def serve_check(
    file: Learner,
    url: Annotated[str | None, typer.Option(help="A running server, in place of `transformers serve`.")] = None,
    model: Annotated[str | None, typer.Option(help="The model's name at that server.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve the champion, or the candidate that waits, and compare its answers with the evaluation's."""
    from sealrun.learner import commands

    if model and not url:
        raise InputError("--model names the model at a running server. Give --url too.")
    with _on_signals(signal.default_int_handler):  # so that the server is ended too
        result = commands.serve_check(file, url, model)
    show(result, as_json, _describe_serving)
    raise typer.Exit(0 if result["passed"] else 1)


class _Stop(threading.Event):
    """Once it is set, the process ends in time, whatever it waits for. The records are safe from any kill."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json, self.obeyed = as_json, threading.Event()

    def set(self) -> None:
        super().set()
        threading.Thread(target=self._enforce, daemon=True).start()

    def _enforce(self) -> None:
        if not self.obeyed.wait(_SECONDS_TO_STOP):
            self.obeyed.set()
            say(f"It did not stop within {_SECONDS_TO_STOP:g} s, so it ends here. The next tick goes on.")
            if self.as_json:
                print(json.dumps({"status": "paused"}), flush=True)
            os._exit(PAUSED_EXIT_STATUS)


@contextmanager
def _stop_on_signals(as_json: bool) -> Iterator[threading.Event]:
    stop = _Stop(as_json)
    # From a thread, since the handler may interrupt the main one while that holds the event's lock.
    with _on_signals(lambda *_: threading.Thread(target=stop.set).start()):
        try:
            yield stop
        finally:
            stop.obeyed.set()


@contextmanager
def _on_signals(handler: Callable[..., object]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _describe_tick(result: Json) -> Iterator[str]:
    yield f"{result['kind']} (round {result['round']}): {result['reason']}"
    if result["outcome"]:
        yield f"{_words(result['outcome']).capitalize()}: {result['verdict']}."
    if result["left_out"]:
        yield f"Left out as unusable: {counted(result['left_out'], 'row')}. `sealrun learner status` says why."
    if result["status"] in ("open", "paused"):
        yield "The round is not over. Another worker, or the next tick, goes on with it."
    yield from _describe_failures(result["failures"])


def _describe_failures(receipts: list[Json]) -> Iterator[str]:
    for receipt in receipts:
        yield f"The step {receipt['step']} failed: {receipt['problem']}"
        yield receipt["next"] + (f" The log is in the home, in {receipt['folder']}." if receipt["folder"] else "")


def _describe_batch(result: Json) -> Iterator[str]:
    yield (
        f"Batch {result['batch']} ({_origin(result)}): {result['accepted']:,} rows accepted, {result['reserved']:,} of "
        f"them for the reserve; {result['refused']:,} refused."
    )
    yield from (f"  {refusal['place']}: {refusal['reason']}" for refusal in result["refusals"][:_SHOWN])
    if result["refused"] > _SHOWN:
        yield "  `sealrun learner status --json` lists them all."


def _describe_serving(result: Json) -> Iterator[str]:
    yield f"Round {result['round']}, {result['server']}: {result['agreed']} of {result['rows']} answers agree."
    for each in result["differing"][:_SHOWN]:
        yield from (f"  evaluated: {each['evaluated']!r}", f"  served:    {each['served']!r}")


def _describe_status(status: Json) -> Iterator[str]:
    if champion := status["champion"]:
        behind = ", ".join(
            f"{each['rows']:,} of batch {each['batch']} ({_origin(each)})" for each in champion["batches"]
        )
        yield f"Champion: round {champion['round']}, test score {_score(champion, 'test')}, {status['home']}/champion"
        yield f"Rows behind it: {champion['problem'] or behind or 'none, as it is the base model'}"
    else:
        yield "There is no champion yet."
    for each in status["rollbacks"][-_SHOWN:]:
        yield f"Rolled back from round {each['from_round']} to round {each['round']}, {each['time']}."
    if status["awaiting_approval"]:
        yield f"Round {status['awaiting_approval']} waits for `sealrun learner approve`."
    risk = status["risk"]
    yield f"Decisions: {risk['decisions']}. Risk of a false promotion among them: up to {risk['false_promotion']:.1%}"
    yield "Rows: " + (", ".join(f"{count:,} {part}" for part, count in status["rows"].items() if count) or "none")
    if rounds := status["rounds"]:
        header = ["Round", "Kind", "Outcome", "Dev", "Test", "Sanity", "Fresh", "Gain (95% interval)", "p (needed)"]
        yield from ["", *table(header, map(_round_cells, rounds))]
        for last in [round for round in rounds if round["left_out"]["rows"]][-1:]:
            yield f"Left out of {last['id']} as unusable: {counted(last['left_out']['rows'], 'row')}."
            yield from (f"  {reason}" for reason in last["left_out"]["reasons"][:_SHOWN])
        yield from _describe_failures([each for each in rounds[-1]["receipts"] if each["outcome"] == "failed"])
    batches = [
        [each["batch"], _origin(each), sum(each["parts"].values()), each["parts"].get("refused", 0), each["source"]]
        for each in status["batches"]
    ]
    yield from ["", *table(["Batch", "Origin", "Rows", "Refused", "Source"], batches)]
    for last in status["ticks"][-1:]:
        yield from ["", f"Last tick, {last['time']}: {last['kind']}. {last['reason']}"]
        yield from [f"Privacy: {last['privacy']['method']}"] if "method" in last["privacy"] else []
        yield from last["privacy"]["closed"] + last["privacy"]["warnings"]


def _round_cells(round: Json) -> list[object]:
    found, gain = round["decision"] or round["monitor"], "–"
    if found:
        gain = f"{found.get('gain', found.get('change')):+.3f}"
        gain += "" if found["low"] is None else f" ({found['low']:+.3f} to {found['high']:+.3f})"
    kind = round["kind"] + (f", attempt {round['attempt']}" if round["attempt"] > 1 else "")
    kind += f", retry of {round['retries']}" if round["retries"] else ""
    outcome = _words(round["outcome"]) + (", rolled back" if round["rolled_back"] else "")
    scores = [_score(round, part) for part in ("dev", "test", "sanity", "fresh")]
    p_value = "{p_value:.2g} ({alpha:.2g})".format_map(round["decision"]) if round["decision"] else "–"
    return [round["round"], kind, outcome, *scores, gain, p_value]


def _score(model: Json, part: str) -> str:
    return f"{model['scores'][part]['score']:.3f}" if part in model["scores"] else "–"


def _origin(batch: Json) -> str:
    marks = {"model-labelled": batch["model_labelled"], "withdrawn": batch.get("withdrawn")}
    marks["set aside"] = batch.get("set_aside")
    return ", ".join([batch["origin"], *(mark for mark, applies in marks.items() if applies)])


def _words(name: str) -> str:
    return name.replace("_", " ")
