"""Has a saved speech model speak, and measures how well it does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated

from pydantic import Field

from sealrun.data.audio import read_sound, write_sound
from sealrun.data.dataset import Dataset, open_dataset, require_mapped
from sealrun.data.order import subset
from sealrun.data.originals import own_columns
from sealrun.data.records import RowError
from sealrun.data.settings import DataSettings
from sealrun.data.speech import Clip, Prompt, Spoken, Utterance
from sealrun.data.timing import EXAMPLE, frame_budget, parse_marks
from sealrun.errors import InputError
from sealrun.operations.saved_models import ARGUMENTS, Evaluation, named_model, pin_saved, with_trained_columns
from sealrun.plans.codecs import SavedSpeech, planned_codec, saved_speech
from sealrun.plans.documents import Overrides, override, validate
from sealrun.plans.pins import TOKENIZER_FILES, WEIGHT_FILES, ModelPin, Pin, local_input, pin_files
from sealrun.plans.recipe import ModelSettings
from sealrun.plans.speech import MOSS
from sealrun.runs.layout import enclosing_run
from sealrun.runs.originals import plan_of
from sealrun.settings import LocalPath, ModelName, NonNegative, Section, Text
from sealrun.storage import Json, derive_seed
from sealrun.tokens.overlong import SPEECH, Limit

TEMPERATURE = 0.8
_Seconds = Annotated[float, Field(gt=0, le=86_400)]
_OPTIONS = {"instruction": "--instruction", "language": "--language", "reference": "--reference", "length": "--seconds"}


class ListenerSettings(Section):
    name: ModelName = "openai/whisper-tiny"
    revision: Text | None = None
    language: Text = "en"
    choices: Annotated[list[Text], Field(min_length=2)] | None = None


class _CodecAccess(Section):
    folder: LocalPath | None = None
    trust_remote_code: bool = False


class _Access(Section):
    codec: _CodecAccess = Field(default_factory=_CodecAccess)


class _Measuring(_Access):
    data: DataSettings
    listener: ListenerSettings = Field(default_factory=ListenerSettings)
    temperature: NonNegative = TEMPERATURE


class _Request(Section):
    seconds: _Seconds | None
    max_seconds: _Seconds
    temperature: NonNegative


@dataclass(frozen=True)
class _Model:
    pin: ModelPin
    saved: SavedSpeech


def speak(
    model: str | Path,
    text: str,
    out: Path,
    *,
    instruction: str | None = None,
    language: str | None = None,
    reference: Path | None = None,
    seconds: float | None = None,
    max_seconds: float = 30.0,
    temperature: float = TEMPERATURE,
    seed: int = 0,
    overrides: Overrides | None = None,
    allow_download: bool = False,
) -> Json:
    """Writes `text`, spoken, to `out`. The prompt must have the form that the model was trained with."""
    validate(_Request, {"seconds": seconds, "max_seconds": max_seconds, "temperature": temperature}, ARGUMENTS)
    _check_destination(out, reference)
    access = validate(_Access, override({}, overrides or ()), ARGUMENTS).codec
    found = _open(str(model), pin_saved(named_model(model, allow_download)), access, allow_download)
    try:
        prompt = _prompt(found.saved, text, instruction, language, reference, seconds)
    except RowError as error:
        raise InputError(str(error)) from None

    from sealrun.models.speech.speaker import Speaker

    max_frames = math.ceil(max_seconds * found.saved.codec.frame_rate)
    said = Speaker(found.pin, found.saved).say(prompt, max_frames, temperature, derive_seed(seed, "speak"))
    write_sound(out, said.sound)
    facts = {"seconds": said.sound.length / said.sound.rate, "frames": said.frames, "sample_rate": said.sound.rate}
    return {"out": str(out.absolute()), **facts, "finished": said.finished}


def evaluate_speech(
    names: list[ModelSettings],
    pins: list[ModelPin],
    request: Evaluation,
    overrides: Overrides | None,
    progress: Callable[[int, int], None] | None,
) -> Json:
    """The report of `evaluation.evaluate`, for one or two named speech models."""
    name, data, scorer, allow_download = names[0].name, request.data, request.scorer, names[0].allow_download
    settings = validate(_Measuring, override({"data": {"duplicates": "keep"}}, overrides or ()), ARGUMENTS)
    models = [_open(str(one.name), pin, settings.codec, allow_download) for one, pin in zip(names, pins, strict=True)]
    if scorer not in (None, "wer"):
        raise InputError(f'{name} is a speech model, and "{scorer}" scores text. Use --scorer wer, or none.')
    whisper = _pin_listener(settings.listener, allow_download) if scorer else None
    opened = [_open_rows(data, settings.data, model, request.max_rows) for model in models]
    rows, columns = [list(each) for each in opened], own_columns(opened[0])

    from sealrun.evaluation.listening import Listener
    from sealrun.evaluation.speech import SpeechResult, compare_speech, measure, summarize_speech
    from sealrun.models.speech.speaker import Speaker

    listener = Listener(whisper, settings.listener.language, settings.listener.choices) if whisper else None
    speakers = [Speaker(model.pin, model.saved) for model in models]
    kept = list(range(len(rows[0])))
    for speaker, own in zip(speakers, rows, strict=True):  # a row that is too long for one model is dropped for all
        limit = Limit(settings.data.overlong, context=speaker.context, wording=SPEECH)
        dropped = limit.dropped({n: speaker.length(own[n]) for n in kept}, lambda n: rows[0][n].place, len(kept))
        kept = [number for number in kept if number not in dropped]
    done, measured = count(1), list[list[SpeechResult]]()
    for speaker, own in zip(speakers, rows, strict=True):
        found = measure(
            speaker,
            [own[number] for number in kept],
            listener,
            max_frames=request.max_new_tokens,
            temperature=settings.temperature,
            round_trip=not measured,
            on_row=lambda: progress(next(done), len(kept) * len(models)) if progress else None,
        )
        measured.append(found)
    results, *other = measured
    report = {"model": name, "data": data, "scorer": scorer, "rows": len(rows[0]), **summarize_speech(results)}
    report |= {"dropped": len(rows[0]) - len(kept), "listener": whisper and whisper.identity | {"name": whisper.name}}
    lines = [result.to_json() | {"columns": columns[number]} for number, result in zip(kept, results, strict=True)]
    for theirs in other:
        report |= {"against": {"model": names[1].name, **summarize_speech(theirs)}, **compare_speech(results, theirs)}
        lines = [line | {"against": found.to_json()} for line, found in zip(lines, theirs, strict=True)]
    other_codec = models[0].saved.codec.identity != models[-1].saved.codec.identity
    notes = ["The two models have other codecs, so their losses are not comparable."] if other_codec else []
    return report | {"notes": notes, "results": lines}


def _open(name: str, pin: ModelPin, access: _CodecAccess, allow_download: bool) -> _Model:
    """What a model's folder says can neither allow a download nor run code. Only this command's arguments can."""
    if (saved := saved_speech(pin)) is None:
        raise InputError(f"{name} is not a speech model. Give a run that was trained with method: speech.")
    codec = saved.codec.pin
    if codec.name == MOSS and not (access.trust_remote_code and codec.commit):
        raise InputError(
            f"{name} needs the codec {MOSS}, which runs Python code from its commit {codec.commit}.\n"
            "To allow that, add --set codec.trust_remote_code=true."
        )
    changes: Json = {"allow_download": allow_download}
    if not codec.commit:
        assert pin.weights is not None
        place = local_input(codec.name, Path(pin.weights.name), pin.origin)
        if not place.is_dir() and (run := enclosing_run(Path(pin.weights.name))):  # the run has moved without it
            place = Path(planned_codec(plan_of(run)).pin.name)
        changes["name"] = access.folder or str(place)
        if not Path(changes["name"]).is_dir():
            raise InputError(f"The model's codec is not in {changes['name']}. Give its place: --set codec.folder=PATH.")
    elif access.folder:
        raise InputError(f"codec.folder is for a codec that has moved, and this model's is {codec.name}. Leave it out.")
    moved_codec = saved.codec.model_copy(update={"pin": codec.model_copy(update=changes)})
    return _Model(pin, saved.model_copy(update={"codec": moved_codec}))


def _prompt(
    saved: SavedSpeech,
    text: str,
    instruction: str | None,
    language: str | None,
    reference: Path | None,
    seconds: float | None,
) -> Prompt:
    if not text.strip():
        raise InputError("The text is blank. Give the words to speak.")
    if any("\ud800" <= character <= "\udfff" for character in f"{text}{instruction}{language}"):
        raise InputError("The text holds bytes that are not UTF-8. Send it as UTF-8.")
    given = {"instruction": instruction, "language": language, "reference": reference, "length": seconds}
    for field, value in given.items():
        if (field in saved.prompt) == (value is None):
            did, remedy = ("with", "Give") if value is None else ("without", "Leave out")
            raise InputError(f"This model was trained {did} {field} in its prompts. {remedy} {_OPTIONS[field]}.")
    marks, codes = parse_marks(text), saved.codec.code_format
    if ("timing" in saved.prompt) == (marks is None):
        remedy = f'Write the text as "{EXAMPLE}"' if marks is None else "Leave them out"
        raise InputError(f"This model was trained {'without' if marks else 'with'} timing marks. {remedy}.")
    voice = None
    if reference:
        sound = read_sound(reference)
        voice = Clip(codes.frames_of(sound), sound.length / sound.rate, sha256=sound.sha256, path=str(reference))
    frames = math.ceil(round(seconds * codes.frame_rate, 9)) or 1 if seconds else None
    frames = frame_budget(marks, codes.frame_rate) if marks else frames
    return Prompt(
        text.strip(), instruction and instruction.strip(), language and language.strip(), voice, frames, marks
    )


def _check_destination(out: Path, reference: Path | None) -> None:
    if out.suffix.lower() not in (".wav", ".flac") or out.is_dir():
        raise InputError(f"{out} is no name for audio. Name a file that ends in .wav or .flac.")
    if run := enclosing_run(out):
        raise InputError(f"{out} lies inside the run {run}, which is sealed. Name a file outside it.")
    if reference and out.resolve() == reference.resolve():
        raise InputError(f"{out} is the reference, and would be overwritten. Name another file.")


def _pin_listener(settings: ListenerSettings, allow_download: bool) -> Pin:
    try:
        return pin_files(
            settings.name, settings.revision, TOKENIZER_FILES + WEIGHT_FILES, allow_download=allow_download
        )
    except InputError as error:
        raise InputError(f"The scorer wer listens with {settings.name} (listener.name).\n{error}") from error


def _open_rows(data: str, settings: DataSettings, model: _Model, max_rows: int | None) -> Dataset[Utterance]:
    settings = with_trained_columns(settings, data, [model.pin])
    shape = Spoken(model.saved.codec.code_format, list(model.saved.prompt))
    rows = open_dataset(data, settings, shape.without_switches())
    require_mapped([rows])
    return subset(rows, max_rows, 0) if max_rows else rows
