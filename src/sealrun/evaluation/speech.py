"""Measures a speech model on held-out rows: its loss, and the word error rate of what it says."""

from collections.abc import Callable

from sealrun.data.audio import Sound
from sealrun.data.speech import Utterance
from sealrun.errors import InputError
from sealrun.evaluation.listening import Listener
from sealrun.evaluation.summary import bounds, compare, described, ratio_shares, summarize
from sealrun.models.speech.speaker import Speaker
from sealrun.models.speech.voice import speech_loss
from sealrun.scoring.statistics import mean_interval, paired_difference
from sealrun.scoring.words import word_errors
from sealrun.storage import Json, derive_seed


def measure(
    speaker: Speaker,
    rows: list[Utterance],
    listener: Listener | None,
    *,
    max_frames: int,
    temperature: float,
    round_trip: bool,
    on_row: Callable[[], None],
) -> list[Json]:
    """A result for each row. Its `loss` is per frame, and their weighted mean is a run's eval_loss."""
    frames, results = sum(row.clip.frames for row in rows), []
    for row in rows if listener else []:
        if listener and not listener.words(row.prompt.text):
            raise InputError(f"{row.place}: the text has no words to listen for. Leave the row out.")
    for number, row in enumerate(rows):
        loss = speech_loss(*speaker.losses(row), frames, len(rows)) * frames / row.clip.frames
        result = {"place": row.place, "text": row.prompt.text, "loss": loss, "target_tokens": row.clip.frames}
        result |= {"score": None, "finished": None, "unparseable": False}
        if listener:
            said = speaker.say(row.prompt, max_frames, temperature, derive_seed("wer", number))
            result |= _heard(listener, said.sound, row) | {"finished": said.finished}
            if round_trip:
                result["ceiling"] = _heard(listener, speaker.round_trip(row), row)
        results.append(result)
        on_row()
    return results


def summarize_speech(results: list[Json]) -> Json:
    summary = summarize(results)
    if summary["scored"]:
        summary |= _error_rate(results)
    if "ceiling" in results[0]:
        summary["ceiling"] = _error_rate([result["ceiling"] for result in results])
    return summary


def compare_speech(first: list[Json], second: list[Json]) -> Json:
    """First minus second. Fewer errors win."""
    found = compare(first, second)
    if by_row := found["difference"]:
        paired = described(paired_difference(_shares(first), _shares(second)))
        found["difference"] = paired | {"wins": by_row["losses"], "losses": by_row["wins"]}
    return found


def _heard(listener: Listener, sound: Sound, row: Utterance) -> Json:
    heard, wanted = listener.hear(sound), listener.words(row.prompt.text)
    return {"heard": heard, "words": len(wanted), "score": word_errors(wanted, listener.words(heard)) / len(wanted)}


def _error_rate(results: list[Json]) -> Json:
    """All errors over all words."""
    rate = mean_interval(_shares(results))
    return {"score": rate.mean, "interval": bounds(rate.low and max(rate.low, 0.0), rate.high)}


def _shares(results: list[Json]) -> list[float]:
    rates, words = [result["score"] for result in results], [result["words"] for result in results]
    # With equal weights the rates are their own shares, and right-or-wrong ones keep their exact interval.
    return rates if len(set(words)) == 1 else ratio_shares(rates, words)
