"""`init` and `inspect`."""

import math
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.data_options import ColumnOption, DownloadFlag, SystemOption, ToolsOption, data_overrides, one_file
from sealrun.cli.output import JsonFlag, SetOption, printable, say_notes, show
from sealrun.cli.porting import describe_port
from sealrun.errors import InputError
from sealrun.storage import Json

commands = typer.Typer()

_BAR_WIDTH = 40


@commands.command()
def init(
    recipe: Annotated[Path, typer.Argument(metavar="[RECIPE]", help="The file to write.")] = Path("recipe.yaml"),
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Hub name[@revision], a folder, or a run.")
    ] = None,
    files: Annotated[
        list[str] | None, typer.Option("--data", metavar="FILE", help="The rows to train on: a file or a glob.")
    ] = None,
    configuration: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="A TRL, Axolotl or LLaMA-Factory file to port.")
    ] = None,
    tools: ToolsOption = None,
    system: SystemOption = None,
    column: ColumnOption = None,
    overrides: SetOption = None,
    allow_download: DownloadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a commented recipe for a model and a data file, or from another trainer's configuration."""
    from sealrun.operations.porting.command import port
    from sealrun.operations.starter import init

    changes, data = data_overrides(tools, system, column, overrides), Path(one_file(files)) if files else None
    if configuration:
        result = port(configuration, recipe, model=model, data=data, overrides=changes, allow_download=allow_download)
    elif model and data:
        result = init(model, data, recipe, overrides=changes, allow_download=allow_download)
    else:
        raise InputError("init needs both --model NAME and --data FILE, or --from FILE to port a configuration.")
    say_notes(result["notes"])
    show(result, as_json, _describe_recipe)


@commands.command()
def inspect(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe, a saved plan or a run.")],
    examples: Annotated[int, typer.Option(min=0, help="How many rows of each stage to show.")] = 3,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show which tokens are trained, the rows' lengths, what prefix sharing saves, and the memory of a worker."""
    from sealrun.operations.inspection import inspect

    result = inspect(recipe, overrides, examples=examples)
    say_notes(result["notes"])
    if not as_json:
        _print_examples(result["examples"])
    show(result, as_json, _describe_corpus if "corpus" in result else _describe_tokens)


def _describe_recipe(result: Json) -> Iterator[str]:
    if "from" in result:
        yield from describe_port(result)
    if result["plan_id"] is None:
        return
    yield (
        f"Wrote {result['recipe']}: {result['rows']:,} rows to train on, {result['held_out_rows']:,} held out, "
        f"{result['total_updates']:,} updates."
    )
    if columns := result["columns"]:
        yield "Columns: " + ", ".join(f'the {ours} is "{theirs}"' for ours, theirs in columns.items()) + "."
    yield "Next: sealrun inspect {0}, then sealrun train {0}".format(shlex.quote(result["recipe"]))


def _print_examples(examples: list[Json]) -> None:
    colour = (sys.stdout.isatty() or os.environ.get("FORCE_COLOR")) and not os.environ.get("NO_COLOR")

    def marked(text: str) -> str:
        return typer.style(text, fg="green", bold=True) if colour else f"⟦{text}⟧"

    if any(example["trained_tokens"] for example in examples):
        print(f"Trained tokens look {marked('like this')}.\n")
    for example in examples:
        place = ", ".join(filter(None, [example["place"], example.get("answer")]))
        print(printable(f"── {place}: {example['tokens']:,} tokens, {example['trained_tokens']:,} trained"))
        spans = ((printable(span["text"]), span["trained"]) for span in example["spans"])
        print("".join(marked(text) if trained else text for text, trained in spans), end="\n\n")


def _describe_corpus(result: Json) -> Iterator[str]:
    for part in result["corpus"]:
        yield f"{part['stage']}: {part['tokens']:,} tokens, of which the run makes {part['epochs']:.3g} epochs"
    if result["held_out_tokens"]:
        yield f"held out: {result['held_out_tokens']:,} tokens"
    yield from _describe_memory(result["memory"])


def _describe_tokens(result: Json) -> Iterator[str]:
    lengths, sharing, reserved = result["lengths"], result["sharing"], result["reserved_for_completion"]
    yield (
        f"{'Prompt lengths' if reserved else 'Lengths'} of {result['rows']:,} rows, in tokens: "
        f"{lengths['min']:,} to {lengths['max']:,}, median {lengths['median']:,.0f}"
    )
    tallest = max(part["rows"] for part in lengths["histogram"])
    for part in lengths["histogram"]:
        bar = "█" * math.ceil(part["rows"] * _BAR_WIDTH / tallest)
        yield f"  {part['from']:>7,} to {part['to']:<7,} {part['rows']:>9,} {bar}".rstrip()
    yield ""
    yield from _describe_overlong(result)
    yield (
        f"Prefix sharing saves {sharing['saved']:.0%} of the {'prompt tokens' if reserved else 'tokens'} to compute: "
        f"{sharing['tree_tokens']:,} in place of {sharing['tokens']:,}, over {sharing['updates']:,} of the updates."
    )
    yield f"Generation stops at: {' '.join(result['stop_tokens'])}"
    yield from _describe_memory(result["memory"])


def _describe_memory(memory: Json) -> Iterator[str]:
    def size(part: str) -> str:
        return f"{memory[part] / 1e9:,.1f} GB"

    yield (
        f"A worker on {'a GPU' if memory['device'] == 'cuda' else 'the CPU'} needs about {size('total')} of memory: "
        f"{size('weights')} for weights, {size('trained_state')} for trained state, {size('one_pass')} for one pass, "
        f"and {size('process')} for the process."
    )
    if memory["fits"] is False:
        yield f"That does not fit in the {size('available')} that are free here."
    if memory["advice"]:
        yield "To take less:"
        yield from (f"  {line}" for line in memory["advice"])


def _describe_overlong(result: Json) -> Iterator[str]:
    overlong, reserved = result["overlong"], result["reserved_for_completion"]
    if result["max_length"] is None:
        yield "The model has no limit on length."
        return
    limit = f"{result['max_length']:,} tokens" + (f", {reserved:,} of them kept for the completion" if reserved else "")
    if not overlong["rows"]:
        yield f"Every row fits in {limit}."
        return
    fate = "`train` refuses them." if overlong["remedy"] else "They are dropped."
    if (cut := overlong["truncated_rows"]) and not overlong["remedy"]:
        fate = f"Cut: {cut:,}, which lose {overlong['truncated_tokens']:,} tokens. Dropped: {overlong['rows'] - cut:,}."
    yield f"Rows that do not fit in {limit}: {overlong['rows']:,}. {fate}"
    for row in overlong["first"]:
        yield f"  {row['place']}: {'at least ' if 'at_least' in row else ''}{row['tokens']:,}"
    if overlong["remedy"]:
        yield overlong["remedy"]
