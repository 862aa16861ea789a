"""The shape of speech rows: a text, and its recording or its codes."""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

from sealrun.data.audio import Sound, read_sound
from sealrun.data.columns import listed, unread
from sealrun.data.messages import read_text
from sealrun.data.prompts import short_hash
from sealrun.data.reading import Context, Parsed, Shape
from sealrun.data.records import RowError, kind_of, quoted, unwrapped
from sealrun.data.timing import Mark, frame_budget, marks_of
from sealrun.storage import Json, hash_value

_FRAMES_OF_SLACK = 2
"""Encoders pad the end of a recording in different ways."""


@dataclass(frozen=True)
class CodeFormat:
    names: tuple[str, ...]
    """What a row's `codec` may say."""
    codebooks: int
    codebook_size: int
    frame_rate: float

    def frames_of(self, sound: Sound) -> int:
        return math.ceil(Fraction(sound.length, sound.rate) * Fraction(self.frame_rate))


@dataclass(frozen=True)
class Clip:
    """Ready codes, or else a recording."""

    frames: int
    seconds: float
    codes: list[list[int]] | None = None
    sha256: str | None = None
    path: str | None = None


@dataclass(frozen=True)
class Prompt:
    text: str
    instruction: str | None = None
    language: str | None = None
    reference: Clip | None = None
    frames: int | None = None
    marks: list[Mark] | None = None


@dataclass(frozen=True)
class Utterance:
    prompt: Prompt
    clip: Clip
    place: str


class Spoken(Shape[Utterance]):
    columns = ("audio", "text", "codes", "codec", "instruction", "language", "reference", "timing")
    reads_other_files = True

    def __init__(self, codes: CodeFormat, fields: list[str]) -> None:
        """`fields` are what the prompt holds besides the text."""
        self.codes, self.fields, self.name = codes, fields, f"speech {codes} {fields}"

    @property
    def described(self) -> Json:
        codes = self.codes
        codec = f"{codes.names[-1]}, with {codes.codebook_size} entries and {codes.frame_rate} frames a second"
        keys = {"speech.codec": codec, "speech.codec.codebooks": codes.codebooks, "speech.prompt": self.fields}
        return {"kind of row": "speech"} | keys

    def parse(self, record: Json, context: Context) -> Parsed:
        record = {name: value for name, value in record.items() if value != "" or name == "instruction"}
        text = read_text(self._column(record, "text", context), "text").strip()
        if not text:
            raise RowError("text is blank. Fill it in, or leave the row out.")
        files: Json = {}
        clip = self._target(record, context, files)
        prompt: Json = {"text": text}
        for field in sorted(set(self.fields) - {"length"}):
            value = self._column(record, field, context)
            if field == "reference":
                prompt[field] = self._reference(value, context, files)
            elif field == "timing":
                prompt["marks"] = marks_of(unwrapped(value, field), clip["seconds"])
            else:
                prompt[field] = read_text(value, field).strip()
        unused = [name for name in self.columns[4:] if record.get(name) and name not in self.fields]
        remarks = tuple((f"Rows whose {name} is not used, as speech.prompt does not list it", "") for name in unused)
        others = {name: value for name, value in record.items() if name not in self.columns}
        remarks += unread(others, context.mapping, [{"content": text}], trains=self.trains)
        same_speech = short_hash(hash_value(clip).encode())
        key = short_hash(f"{same_speech} {prompt!a}".encode())
        return Parsed([prompt, clip], key, same_speech, files, remarks=remarks, seconds=clip["seconds"])

    def build(self, value: Any, aside: Any, place: str, context: Context) -> Utterance:
        (prompt, clip), paths = value, {column: str(context.file.parent / stamp[0]) for column, stamp in aside.items()}
        if "reference" in prompt:
            prompt["reference"] = Clip(**prompt["reference"], path=paths.get("reference"))
        if "marks" in prompt:
            prompt["marks"] = [Mark(*mark) for mark in prompt["marks"]]
            prompt["frames"] = frame_budget(prompt["marks"], self.codes.frame_rate)
        elif "length" in self.fields:
            prompt["frames"] = clip["frames"]
        return Utterance(Prompt(**prompt), Clip(**clip, path=paths.get("audio")), place)

    def portable(self, aside: Any, folder: Path) -> Any:
        return {column: [stamp[0].removeprefix(f"{folder}/")] for column, stamp in (aside or {}).items()}

    def is_current(self, aside: Any) -> bool:
        return all(_stamp(Path(stamp[0])) == stamp for stamp in aside.values())

    def _column(self, record: Json, name: str, context: Context) -> Any:
        if name in record:
            return record[name]
        wanted = quoted(context.mapping[name]) if name in context.mapping else name
        wanted += {"text": "", "audio": " or codes"}.get(name, ", which speech.prompt lists")
        raise RowError(f"the row has no {wanted}; its columns are {listed(record)}. Name one in data.columns.{name}.")

    def _target(self, record: Json, context: Context, files: Json) -> Json:
        if "codes" not in record:
            return self._recording(self._column(record, "audio", context), "audio", context, files)
        if record.get("codec", self.codes.names[0]) not in self.codes.names:
            raise RowError(
                f"the codes are of the codec {quoted(record['codec'], 120)}, and the plan's is {self.codes.names[-1]}. "
                "Set speech.codec to theirs, or give the audio without codes."
            )
        clip = self._ready(unwrapped(record["codes"], "codes"), "codes")
        if "audio" in record:
            heard = self._recording(record["audio"], "audio", context, files)
            if abs(heard["frames"] - clip["frames"]) > _FRAMES_OF_SLACK:
                raise RowError(
                    f"codes has {clip['frames']:,} frames, and {heard['seconds']:.2f} seconds of audio at "
                    f"{self.codes.frame_rate:g} frames a second make {heard['frames']:,}. Leave the codes out."
                )
            clip["seconds"] = heard["seconds"]
        return clip

    def _reference(self, value: Any, context: Context, files: Json) -> Json:
        if isinstance(value, list) or (isinstance(value, str) and value.startswith("[[")):
            return self._ready(unwrapped(value, "reference"), "reference")
        return self._recording(value, "reference", context, files)

    def _recording(self, name: Any, column: str, context: Context, files: Json) -> Json:
        if not isinstance(name, str):
            raise RowError(f"{column} is {kind_of(name)}. Give the path of a WAV or FLAC file.")
        path = context.file.parent / name.strip()
        files[column] = _stamp(path)  # before reading, so that a change meanwhile shows the next time
        sound = read_sound(path)
        return {"frames": self.codes.frames_of(sound), "seconds": sound.length / sound.rate, "sha256": sound.sha256}

    def _ready(self, codes: Any, column: str) -> Json:
        books, size = self.codes.codebooks, self.codes.codebook_size
        if not isinstance(codes, list) or not codes or set(map(type, codes)) != {list}:
            raise RowError(f"{column} is not a list of frames. Write it as [frames, {books}] whole numbers.")
        if widths := set(map(len, codes)) - {books}:
            remedy = "Transpose it." if len(codes) == books else "Set that key, or encode the audio again."
            raise RowError(
                f"a frame of {column} has {min(widths)} codes, and speech.codec.codebooks is {books}. {remedy}"
            )
        flat = list(chain.from_iterable(codes))
        if set(map(type, flat)) != {int} or min(flat) < 0 or max(flat) >= size:
            bad = next(code for code in flat if type(code) is not int or not 0 <= code < size)
            raise RowError(
                f"{column} holds {quoted(bad)}, and the codes of {self.codes.names[0]} are whole numbers from 0 to "
                f"{size - 1:,}. Set speech.codec to the codec that made them."
            )
        return {"frames": len(codes), "seconds": len(codes) / self.codes.frame_rate, "codes": codes}


def recordings(value: Any, aside: Json) -> list[tuple[str, str]]:
    """Of a stored row, the path and the hash of each recording that training reads."""
    clips = {"audio": value[1], "reference": value[0].get("reference")}
    return [(stamp[0], clips[column]["sha256"]) for column, stamp in aside.items() if "sha256" in clips[column]]


def _stamp(path: Path) -> list[Any]:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return [str(path)]
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
