"""`sealrun export`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.output import JsonFlag, say_notes, show
from sealrun.storage import Json

commands = typer.Typer()


@commands.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run, or RUN@STEP, RUN@best or RUN@last.")],
    out: Annotated[
        Path | None, typer.Argument(metavar="OUT", help="A new folder. Without it, RUN is an export to --push.")
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add the LoRA adapter into its base.")] = False,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="D", help="float32, bfloat16 or float16. By default the base's, if that does no harm."),
    ] = None,
    gguf: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Merge, and add a GGUF (f16, q8_0, q4_k_m...) and a Modelfile.")
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="REPO", help="Push it to a private repository on the Hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let that repository be public.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a run's model to a folder, reload it with plain transformers, and compare."""
    from sealrun.operations.export import export

    result = export(run, out, merge=merge, dtype=dtype, gguf=gguf, push=push, public=public)
    say_notes(result["notes"])
    show(result, as_json, _describe_export)


def _describe_export(result: Json) -> Iterator[str]:
    if "kind" in result:
        what = {"adapter": "the LoRA adapter", "merged": "the merged model", "whole": "the model"}[result["kind"]]
        what += f" of step {result['step']:,}" if result["step"] else ""
        yield f"Exported {what} to {result['folder']}, in {result['dtype']}."
        yield f"Reloaded, its log-probabilities are within {result['largest_difference']:.1g} of the trained model's."
    if result.get("rounding"):
        yield f"Rounding moved its predictions up to {result['rounding']:.1%} as far as training did."
    if result.get("gguf"):
        yield f"For llama.cpp: llama-server -m {shlex.quote(result['gguf'])}"
    if result.get("modelfile"):
        yield f"For Ollama: ollama create NAME -f {shlex.quote(result['modelfile'])}"
    if pushed := result["pushed"]:
        access = "private" if pushed["private"] else "public"
        yield f"Pushed to the {access} repository {pushed['repo']}, as {pushed['commit']}."
