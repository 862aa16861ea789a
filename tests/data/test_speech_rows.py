import csv
import json

import numpy as np
import pytest
import soundfile
from support.recipes import write_rows
from support.speech import write_tone

from sealrun.data.audio import read_sound
from sealrun.data.dataset import open_dataset
from sealrun.data.records import RowError
from sealrun.data.settings import DataSettings
from sealrun.data.speech import CodeFormat, Spoken
from sealrun.data.timing import parse_marks, spelled
from sealrun.errors import InputError

FORMAT = CodeFormat(("our/codec", "our/codec@abc"), 3, 32, 12.5)
CODES = [[1, 2, 3], [4, 5, 31]]


def opened(folder, rows, fields=(), **settings):
    path = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    return open_dataset(str(path), DataSettings(**settings), Spoken(FORMAT, list(fields)))


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22_050, 2), (48_000, 6)])
def test_any_rate_and_any_channels_give_the_same_tone_and_frames(tmp_path, rate, channels):
    sound = read_sound(write_tone(tmp_path / "a.wav", 0.5, 440, rate, channels))
    assert FORMAT.frames_of(sound) == 7
    for wanted in (1, 2):
        samples = sound.converted(24_000, wanted).samples
        expected = np.sin(np.arange(12_000) * 2 * np.pi * 440 / 24_000) * 16_000 / 32_768
        assert samples.shape == (wanted, 12_000) and abs(samples - expected)[:, 99:-99].max() < 2e-3


def test_the_hash_is_of_the_sound_and_not_of_its_name_or_format(tmp_path):
    tones = {"a.wav": 440, "sub/b é.flac": 440, "c.wav": 441}
    for name, pitch in tones.items():
        write_tone(tmp_path / name, pitch=pitch)
    first, same, other = (opened(tmp_path, [{"audio": name, "text": "la"}]).sha256 for name in tones)
    assert first == same != other


def test_audio_is_read_again_only_when_it_has_changed(tmp_path, monkeypatch):
    rows, reads = [{"audio": write_tone(tmp_path / "a.wav").name, "text": "la"}], []
    monkeypatch.setattr("sealrun.data.speech.read_sound", lambda path: reads.append(path) or read_sound(path))
    first = opened(tmp_path, rows).sha256
    assert opened(tmp_path, rows).sha256 == first and len(reads) == 1
    write_tone(tmp_path / "a.wav", seconds=0.4)
    assert opened(tmp_path, rows).sha256 != first
    (tmp_path / "a.wav").unlink()
    with pytest.raises(InputError, match="there is no file"):
        opened(tmp_path, rows)


def test_every_recording_that_is_unreadable_or_empty_is_named(tmp_path):
    for name in ("cut.wav", "cut.flac"):
        path = write_tone(tmp_path / name, seconds=2)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (tmp_path / "text.wav").write_text("not audio at all")
    (tmp_path / "nothing.wav").touch()
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "quiet.wav", np.zeros(99), 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 8000, "FLOAT")
    write_tone(tmp_path / "lossy.ogg")
    causes = {
        "cut.wav": "cut short",
        "cut.flac": "leave the row out",
        "text.wav": "cannot be read",
        "nothing.wav": "cannot be read",
        "empty.wav": "is empty",
        "quiet.wav": "all silence",
        "nan.wav": "not finite",
        "lossy.ogg": "Convert it",
        "absent.wav": "no file",
    }
    with pytest.raises(InputError) as refusal:
        opened(tmp_path, [{"audio": name, "text": "la"} for name in causes])
    for number, (line, name) in enumerate(zip(str(refusal.value).splitlines(), causes, strict=True), 1):
        assert line.startswith(f"rows.jsonl, line {number}: ") and name in line and causes[name] in line


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    data = bytearray(write_tone(tmp_path / "a.wav").read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    (tmp_path / "piped.wav").write_bytes(data)
    assert read_sound(tmp_path / "piped.wav").sha256 == read_sound(tmp_path / "a.wav").sha256


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"codes": [[1, 2, 3, 4]]}, "has 4 codes, and speech.codec.codebooks is 3"),
        ({"codes": [[1, 2], [3, 4], [5, 6]]}, "Transpose it"),
        ({"codes": [[1, 2, 32]]}, 'holds "32", .* from 0 to 31'),
        ({"codes": [[1, -2, 3]]}, 'holds "-2"'),
        ({"codes": [[1, 2.0, True]]}, 'holds "2.0"'),
        ({"codes": []}, "not a list of frames"),
        ({"codes": [1, 2, 3]}, "not a list of frames"),
        ({"codes": CODES, "codec": "our/codec@def"}, "the plan's is our/codec@abc"),
        ({"codes": CODES, "audio": "a.wav"}, "2 frames, and 1.00 seconds .* make 13"),
        ({"codes": CODES, "text": " "}, "text is blank"),
        ({"audio": {"path": "a.wav"}}, "audio is an object"),
        ({"audio": "a\0.wav"}, "no file"),
        ({"file": "a.wav"}, 'no audio or codes; its columns are "text", "file"'),
    ],
)
def test_a_row_that_does_not_fit_the_codec_is_refused(tmp_path, row, message):
    write_tone(tmp_path / "a.wav", seconds=1)
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        opened(tmp_path, [{"text": "la"} | row])


def test_timing_becomes_durations_and_pauses_that_add_up_to_the_recording(tmp_path):
    timing = [{"text": " Hello. ", "start": 0.1, "end": 0.7}, {"text": "Bye.", "start": 1, "end": 1.504}]
    row = {"audio": write_tone(tmp_path / "a.wav", seconds=2).name, "text": "Hello. Bye.", "timing": timing}
    prompt = opened(tmp_path, [row], ["timing"])[0].prompt
    assert spelled(prompt.marks) == "[0.10s pause] [0.60s] Hello. [0.30s pause] [0.50s] Bye. [0.50s pause]"
    assert prompt.frames == 25 and parse_marks(spelled(prompt.marks)) == prompt.marks
    assert "timing is not used" in opened(tmp_path, [row]).notes[0]
    faults = {"overlaps": timing[::-1], "in seconds": [timing[0] | {"end": 700}], "not a list": [{}], "no timing": None}
    for message, written in faults.items():
        with pytest.raises(InputError, match=message):
            opened(tmp_path, [row | {"timing": written}], ["timing"])


@pytest.mark.parametrize("text", ["Hello [1s] you", "[1s]", "[1s pause] Hello", "[1s pause]", "[0s] Hello"])
def test_marks_that_leave_words_without_time_are_refused(text):
    with pytest.raises(RowError, match="Write: "):
        parse_marks(text)


def test_a_table_with_its_own_column_names_gives_the_rows_of_json(tmp_path):
    write_tone(tmp_path / "a.wav")
    rows = [{"audio": "a.wav", "text": "7", "reference": CODES}, {"codes": CODES, "text": "b", "reference": "a.wav"}]
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [["a.wav", "", "7", json.dumps(CODES)], ["", json.dumps(CODES), "b", "a.wav"]]
        csv.writer(file).writerows([["File Name", "Codes", "Sentence", "Reference"], *cells])
    table = opened(tmp_path, tmp_path / "rows.csv", ["reference"], columns={"audio": "file_name", "text": "sentence"})
    assert table.sha256 == opened(tmp_path, rows, ["reference"]).sha256


def test_a_text_may_be_said_twice_but_a_recording_is_not_repeated(tmp_path):
    rows = [{"audio": write_tone(tmp_path / f"{n}.wav", pitch=300 + n % 2).name, "text": "la"} for n in range(3)]
    assert len(opened(tmp_path, rows[:2])) == 2
    with pytest.raises(InputError, match=r"line 3: .* repeats .* line 1"):
        opened(tmp_path, rows)
