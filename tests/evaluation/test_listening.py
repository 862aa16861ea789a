"""With the real Whisper and Mimi, where the Hugging Face cache and the spoken digits are at hand."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from sealrun.data.audio import Sound, read_sound
from sealrun.errors import InputError
from sealrun.evaluation.listening import Listener
from sealrun.models.speech.codecs import Coder
from sealrun.plans.codecs import pin_codec
from sealrun.plans.pins import TOKENIZER_FILES, WEIGHT_FILES, pin_files
from sealrun.plans.speech import CodecSettings

DIGITS = Path(__file__).parents[3] / "shared/data/spoken-digits"
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DIGITS.is_dir(), reason="the spoken digits are absent")]


def cached(pin):
    try:
        return pin()
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def whisper():
    return cached(lambda: pin_files("openai/whisper-tiny", None, TOKENIZER_FILES + WEIGHT_FILES, allow_download=False))


def recording(word):
    rows = map(json.loads, (DIGITS / "test.jsonl").read_text().splitlines())
    return read_sound(DIGITS / next(row["audio"] for row in rows if row["text"] == word))


def test_whisper_chooses_the_digit_that_went_through_mimi(whisper):
    coder, listener = (
        Coder(cached(lambda: pin_codec(CodecSettings())), torch.device("cpu")),
        Listener(whisper, "en", WORDS),
    )
    for word in ("one", "seven", "nine"):
        codes = coder.encode(sound := recording(word))
        assert codes.shape == (np.ceil(sound.length / 8000 * 12.5), 12)
        assert listener.hear(coder.decode(codes)) == word


def test_whisper_transcribes_past_its_window_and_numbers_have_one_spelling(whisper):
    def counted(*words):  # Whisper mishears a lone digit
        return np.concatenate([np.pad(recording(word).samples, [(0, 0), (0, 2000)]) for word in words], axis=1)

    listener, early, late = Listener(whisper, "en", None), counted(*WORDS[2:6]), counted(*WORDS[6:])
    assert "".join(listener.words(listener.hear(Sound(early, 8000)))) == "2345"
    both = np.concatenate([np.pad(early, [(0, 0), (0, 30 * 8000)]), late], axis=1)
    heard = "".join(listener.words(listener.hear(Sound(both, 8000))))
    assert heard.startswith("2345") and heard.endswith("89")  # it takes this "seven" for "one"
    assert listener.words("Seven!") == listener.words("7")
    with pytest.raises(InputError, match=r"listener\.language"):
        Listener(whisper, "klingon", None)
