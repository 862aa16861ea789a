"""`eval` and `generate`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.data_options import ColumnOption, DownloadFlag, SystemOption, ToolsOption, data_overrides
from sealrun.cli.output import JsonFlag, SetOption, say, say_notes, show
from sealrun.errors import InputError
from sealrun.storage import Json

commands = typer.Typer()

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN_OR_MODEL", help="A run[@best|@last|@STEP], a model's folder, or a Hub name[@revision]."
    ),
]
NewTokensOption = Annotated[int, typer.Option(min=1, help="Cut a completion off after this many tokens.")]


@commands.command("eval")
def evaluate(
    model: ModelArgument,
    data: Annotated[str, typer.Option(metavar="FILE", help="The held-out rows: a file or a glob.")],
    scorer: Annotated[
        str | None, typer.Option(metavar="NAME", help="exact, tool_call, number, wer or file.py:function.")
    ] = None,
    against: Annotated[str | None, typer.Option(metavar="OTHER", help="Pair each row with another model.")] = None,
    out: Annotated[Path | None, typer.Option(help="The file of per-row results. Default: under evaluations/.")] = None,
    max_rows: Annotated[int | None, typer.Option(min=1, help="Take a fixed sample of this many rows.")] = None,
    max_new_tokens: NewTokensOption = 256,
    tools: ToolsOption = None,
    system: SystemOption = None,
    column: ColumnOption = None,
    overrides: SetOption = None,
    allow_download: DownloadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure a model's held-out loss and score, alone or against another."""
    from sealrun.operations import evaluation

    changes = data_overrides(tools, system, column, overrides)
    result = evaluation.evaluate(
        model,
        data,
        scorer=scorer,
        against=against,
        overrides=changes,
        max_rows=max_rows,
        max_new_tokens=max_new_tokens,
        allow_download=allow_download,
        out=out or evaluation.default_results_file(model, data, scorer, against, changes, max_rows, max_new_tokens),
        progress=lambda done, total: say(f"{done:,} of {total:,} measured") if done < total else None,
    )
    result.pop("results", None)
    say_notes(result.get("notes", ()))
    show(result, as_json, _describe_evaluation)


@commands.command()
def generate(
    model: ModelArgument,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT...", help="Default: all of standard input.")
    ] = None,
    max_new_tokens: NewTokensOption = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option(help="Decides the draws, above temperature 0.")] = 0,
    tools: ToolsOption = None,
    system: SystemOption = None,
    overrides: SetOption = None,
    allow_download: DownloadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Ask a model, with the template, tools and system prompt that it was trained with."""
    from sealrun.operations import generation

    result = generation.generate(
        model,
        prompts or [_piped_prompt()],
        overrides=data_overrides(tools, system, None, overrides),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        allow_download=allow_download,
    )
    say_notes(result["notes"])
    show(result, as_json, lambda _: ["\n\n".join(found["completion"] for found in result["completions"])])
    if not all(found["finished"] for found in result["completions"]):
        say("note: A completion was cut off, by --max-new-tokens or by the model's context.")


def _piped_prompt() -> str:
    if sys.stdin.isatty():
        return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError("Standard input is not UTF-8. Send the prompt as UTF-8.") from error


def _describe_evaluation(result: Json) -> Iterator[str]:
    dropped = f", of which {result['dropped']:,} dropped as overlong" if result["dropped"] else ""
    yield f"{result['rows']:,} rows of {result['data']}{dropped}. Intervals are 95%."
    for measured in filter(None, [result, result.get("against")]):
        yield from ("", measured["model"])
        if measured["score"] is not None:
            yield f"  score  {_figure(measured['score'], measured['interval'])}  by {result['scorer']}"
        if best := measured.get("ceiling"):
            yield f"         {_figure(best['score'], best['interval'])}  at best: real speech through the codec"
        if measured["loss"] is not None:
            yield f"  loss   {_figure(measured['loss'], measured['loss_interval'])}  per target token"
        if result["scorer"]:
            counts = f"{measured['unparseable']:,} unparseable, {measured['cut_off']:,} cut off"
            yield f"  rows   {measured['scored']:,} scored, {counts}"
    if "against" in result:
        yield from ("", "The first minus the second, paired by row")
        if score := result["difference"]:
            counts = f"better on {score['wins']:,} rows, worse on {score['losses']:,}, p = {score['p_value']:.2g}"
            yield f"  score  {_figure(score['mean'], score['interval'], '+')}  {counts}"
        if loss := result["loss_difference"]:
            yield f"  loss   {_figure(loss['mean'], loss['interval'], '+')}"
    yield from ("", f"Per-row results: {result['results_file']}")


def _figure(value: float, interval: list[float] | None, sign: str = "") -> str:
    bounds = f" ({interval[0]:{sign}.4f} to {interval[1]:{sign}.4f})" if interval else ""
    return f"{value:{sign}.4f}{bounds}"
