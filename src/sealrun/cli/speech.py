"""`sealrun speak`."""

from pathlib import Path
from typing import Annotated

import typer

from sealrun.cli.data_options import DownloadFlag
from sealrun.cli.output import JsonFlag, SetOption, say, show

commands = typer.Typer()
_IF_TRAINED = "For a model that was trained with one."


@commands.command()
def speak(
    model: Annotated[str, typer.Argument(metavar="RUN", help="A speech run, RUN@STEP, or an exported model.")],
    text: Annotated[str, typer.Argument(help="The words, with timing marks if it was trained with them.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The .wav or .flac file to write.")],
    instruction: Annotated[str | None, typer.Option(help=f"How to speak. {_IF_TRAINED}")] = None,
    language: Annotated[str | None, typer.Option(help=f"The language. {_IF_TRAINED}")] = None,
    reference: Annotated[Path | None, typer.Option(help=f"A recording of the voice. {_IF_TRAINED}")] = None,
    seconds: Annotated[float | None, typer.Option(help=f"The length. {_IF_TRAINED}")] = None,
    max_seconds: Annotated[float, typer.Option(help="Cut off speech whose prompt gives no length.")] = 30.0,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest codes.")] = 0.8,
    seed: Annotated[int, typer.Option(help="Decides the draws, above temperature 0.")] = 0,
    overrides: SetOption = None,
    allow_download: DownloadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Have a speech model say a text."""
    from sealrun.operations import speech

    result = speech.speak(
        model,
        text,
        out.expanduser(),
        instruction=instruction,
        language=language,
        reference=reference and reference.expanduser(),
        seconds=seconds,
        max_seconds=max_seconds,
        temperature=temperature,
        seed=seed,
        overrides=overrides,
        allow_download=allow_download,
    )
    show(result, as_json, lambda _: [f"Wrote {result['seconds']:.2f} seconds to {result['out']}."])
    if not result["finished"]:
        say("note: The speech was cut off, by --max-seconds or by the model's context.")
