"""`eval`, `generate` and `chat`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.chat import converse
from sealrun.cli.data_options import ColumnOption, DownloadFlag, SystemOption, ToolsOption, data_overrides, one_file
from sealrun.cli.evaluation_output import describe_evaluation
from sealrun.cli.output import JsonFlag, SetOption, say, say_notes, show
from sealrun.errors import InputError

commands = typer.Typer()

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN_OR_MODEL", help="A run[@best|@last|@STEP], a model's folder, or a Hub name[@revision]."
    ),
]
NewTokensOption = Annotated[int, typer.Option(min=1, help="Cut a completion off after this many tokens.")]
TemperatureOption = Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")]
SeedOption = Annotated[int, typer.Option(help="Decides the draws, above temperature 0.")]


@commands.command("eval")
def evaluate(
    model: ModelArgument,
    files: Annotated[
        list[str], typer.Option("--data", metavar="FILE", help="Held-out rows or plain text: a file or a glob.")
    ],
    scorer: Annotated[
        str | None, typer.Option(metavar="NAME", help="exact, tool_call, number, wer or file.py:function.")
    ] = None,
    against: Annotated[str | None, typer.Option(metavar="OTHER", help="Pair each row with another model.")] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="On preference rows: rank by the reward against this model.")
    ] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="RECIPE_OR_RUN", help="Play episodes, running the tools that this names.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Per-row results, as .jsonl or .csv. Default: under evaluations/.")
    ] = None,
    max_rows: Annotated[int | None, typer.Option(min=1, help="Take a fixed sample of this many rows.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Cut a completion off after this many tokens. Default: 256, or --agent's.")
    ] = None,
    max_length: Annotated[int | None, typer.Option(min=2, help="Read plain text this many tokens at a time.")] = None,
    tools: ToolsOption = None,
    system: SystemOption = None,
    column: ColumnOption = None,
    overrides: SetOption = None,
    allow_download: DownloadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure a model's held-out loss and score, alone or against another."""
    from sealrun.operations import evaluation

    changes, data = data_overrides(tools, system, column, overrides), one_file(files)
    arguments = [scorer, against, changes, max_rows, max_new_tokens or evaluation.NEW_TOKENS]
    arguments += filter(None, [max_length, reference, agent and f"{agent} {max_new_tokens}"])
    result = evaluation.evaluate(
        model,
        data,
        scorer=scorer,
        against=against,
        reference=reference,
        agent=agent,
        overrides=changes,
        max_rows=max_rows,
        max_new_tokens=max_new_tokens,
        max_length=max_length,
        allow_download=allow_download,
        out=out or evaluation.default_results_file(model, data, *arguments),
        progress=lambda done, total: say(f"{done:,} of {total:,} measured") if done < total else None,
    )
    rows = result.pop("results")
    say_notes(result.get("notes", ()))
    show(result, as_json, lambda _: describe_evaluation(result, rows))


@commands.command()
def generate(
    model: ModelArgument,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT...", help="Default: all of standard input.")
    ] = None,
    max_new_tokens: NewTokensOption = 256,
    temperature: TemperatureOption = 0.0,
    seed: SeedOption = 0,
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


@commands.command()
def chat(
    model: ModelArgument,
    max_new_tokens: NewTokensOption = 256,
    temperature: TemperatureOption = 0.0,
    seed: SeedOption = 0,
    tools: ToolsOption = None,
    system: SystemOption = None,
    overrides: SetOption = None,
    allow_download: DownloadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Talk with a model, with the template, tools and system prompt that it was trained with."""
    from sealrun.operations.generation import start_conversation
    from sealrun.operations.saved_models import explaining_full_gpu

    with explaining_full_gpu():
        conversation = start_conversation(
            model,
            overrides=data_overrides(tools, system, None, overrides),
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
            allow_download=allow_download,
        )
        result = converse(conversation, quiet=as_json)
    if as_json:
        show(result, as_json, lambda _: ())


def _piped_prompt() -> str:
    if sys.stdin.isatty():
        return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError("Standard input is not UTF-8. Send the prompt as UTF-8.") from error
