"""Measures how well a model predicts plain text: its loss, its perplexity and its bits per byte."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, takewhile

import numpy as np

from sealrun.data.dataset import Dataset
from sealrun.data.problems import check_rows
from sealrun.data.text import Passage
from sealrun.errors import InputError, SealrunError
from sealrun.evaluation.candidate import SavedModel
from sealrun.evaluation.results import Measured
from sealrun.evaluation.summary import bounds, compare, described, ratio_shares, summarize
from sealrun.plans.pins import ModelPin
from sealrun.scoring.statistics import student_difference, student_interval
from sealrun.storage import Json
from sealrun.tokens.alphabet import Alphabet
from sealrun.tokens.rendering import load_tokenizer
from sealrun.tokens.sequences import Sequence

LONGEST_WINDOW = 4096
"""Unless the user asks for more. Attention's time grows with the square of it."""
_TOKENS_AT_ONCE = 1 << 16
_PASSAGES_AT_ONCE = 1000
"""A tokenizer needs hundreds of bytes for each character that it is given."""
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class TextResult(Measured):
    bytes: int = 0
    bits_per_byte: float | None = None


class Predictor(SavedModel):
    """Each document is read alone, behind the token that the model expects before a text."""

    def __init__(self, pin: ModelPin, rows: Dataset[Passage], window: int | None, trained_window: int | None) -> None:
        super().__init__(pin)
        self._tokenizer, self._rows = load_tokenizer(pin), rows
        name, tokenizer, alphabet = pin.tokenizer.name, self._tokenizer, Alphabet(self._tokenizer)
        if window and self.context and window > self.context:
            raise InputError(f"--max-length is {window:,}, and the context of {name} is {self.context:,}. Lower it.")
        self.window = window or trained_window or min(self.context or LONGEST_WINDOW, LONGEST_WINDOW)
        # Text that became an unknown token would cost next to nothing.
        check_rows(rows, lambda row: row.text.strip() and (lost := alphabet.problem(row.text)) and f"it holds {lost}")
        probe = tokenizer("a", return_special_tokens_mask=True)
        marked = zip(probe["input_ids"], probe["special_tokens_mask"], strict=True)
        self._start = [token for token, _ in takewhile(lambda pair: pair[1], marked)][: self.window - 1]
        if not self._start and tokenizer.eos_token_id is None:
            raise InputError(f"{name} has no token to begin a text with. Set eos_token in tokenizer_config.json.")

    def measure(self, progress: Callable[[int, int], None]) -> list[TextResult]:
        """One result for each row, in order."""
        rows = self._rows
        nats, tokens, sizes = np.zeros(len(rows)), np.zeros(len(rows), np.int64), [0] * len(rows)
        windows = (window for document in _documents(rows) for window in self._windows(document, sizes))
        while batch := _take(windows):
            for (_, owners), logprobs in zip(batch, self.network.score([each for each, _ in batch]), strict=True):
                np.subtract.at(nats, owners, logprobs.double().cpu().numpy())
                np.add.at(tokens, owners, 1)
            progress(batch[-1][1][-1] + 1, len(rows))
        if not tokens.any():
            raise InputError(f"{', '.join(rows.files)}: all of the text is blank. Give a file that holds some.")
        results = []
        for row, total, count, size in zip(rows, nats.tolist(), tokens.tolist(), sizes, strict=True):
            if not math.isfinite(total):
                raise SealrunError(f"{row.place}: the loss is {total}, so the model's weights are damaged or diverged.")
            loss, bits = total / count if count else None, total / math.log(2) / size if size else None
            results.append(TextResult(row.place, loss=loss, target_tokens=count, bytes=size, bits_per_byte=bits))
        return results

    def _windows(self, document: list[tuple[int, str]], sizes: list[int]) -> Iterator[tuple[Sequence, list[int]]]:
        """Each with the row of each of its targets. Neighbours share a token, so each is a target exactly once."""
        for number, text in document:
            sizes[number] = len(text.encode())
        ids, owners = list[int](), list[int]()
        for first in range(0, len(document), _PASSAGES_AT_ONCE):
            more, theirs = self._encoded(document[first : first + _PASSAGES_AT_ONCE])
            ids += more
            owners += theirs
        done = len(self._start) if ids[: len(self._start)] == self._start else 0  # a text may spell it out
        before = self._start or [self._tokenizer.eos_token_id]
        while targets := ids[done : done + self.window + 1 - len(before)]:
            whole = before + targets
            if (highest := max(whole)) >= self.vocabulary:
                raise InputError(
                    f"{self._rows[owners[done]].place}: the model has no embedding for the token "
                    f"{self._tokenizer.decode([highest])}. Use the model's own tokenizer."
                )
            yield Sequence(whole, list(range(len(before), len(whole)))), owners[done : done + len(targets)]
            # Some models make no sense of a window that lacks their opening token.
            done, before = done + len(targets), [*self._start, targets[-1]]

    def _encoded(self, passages: list[tuple[int, str]]) -> tuple[list[int], list[int]]:
        """Passages are joined, since a cut can change the tokens beside it. A token is of the one that it begins in."""
        numbers, texts = zip(*passages, strict=True)
        if len(texts) > 1 and not self._tokenizer.is_fast:
            raise InputError("The model has no tokenizer.json, which a text file needs. Give rows with a text column.")
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        found = self._tokenizer("".join(texts), return_offsets_mapping=len(texts) > 1, **options)
        ids, ends = list(found["input_ids"]), list(accumulate(map(len, texts[:-1])))
        starts = [start for start, _ in found["offset_mapping"]] if ends else [0] * len(ids)
        return ids, [numbers[bisect_right(ends, start)] for start in starts]


def _documents(rows: Iterable[Passage]) -> Iterator[list[tuple[int, str]]]:
    """The rows of each that is not blank, with their numbers. A document also ends where a passage is left out."""
    document, last = list[tuple[int, str]](), 0
    for number, row in enumerate(rows):
        if row.number != last + 1:
            yield from [document] if any(text.strip() for _, text in document) else []
            document = []
        document.append((number, row.text))
        last = row.number
    yield from [document] if any(text.strip() for _, text in document) else []


def _take(windows: Iterator[tuple[Sequence, list[int]]]) -> list[tuple[Sequence, list[int]]]:
    batch, size = list[tuple[Sequence, list[int]]](), 0
    while size < _TOKENS_AT_ONCE and (window := next(windows, None)):
        batch.append(window)
        size += len(window[1])
    return batch


def summarize_text(results: list[TextResult]) -> Json:
    summary, bits = summarize(results), student_interval(_bit_shares(results))
    return summary | {
        "perplexity": _exp(summary["loss"]),
        "perplexity_interval": summary["loss_interval"] and list(map(_exp, summary["loss_interval"])),
        "bits_per_byte": bits.mean,
        "bits_per_byte_interval": bounds(bits.low and max(bits.low, 0.0), bits.high),
        "tokens": sum(result.target_tokens for result in results),
        "bytes": sum(result.bytes for result in results),
    }


def compare_text(first: list[TextResult], second: list[TextResult]) -> Json:
    """First minus second. Fewer bits win. Losses are compared only if every row has as many tokens for both."""
    found, pairs = compare(first, second), list(zip(first, second, strict=True))
    if any(a.target_tokens != b.target_tokens for a, b in pairs):
        found["loss_difference"] = None
    paired = student_difference([a - b for a, b in zip(_bit_shares(first), _bit_shares(second), strict=True)])
    gaps = [(a.bits_per_byte or 0) - (b.bits_per_byte or 0) for a, b in pairs]
    counts = {"wins": sum(gap < 0 for gap in gaps), "losses": sum(gap > 0 for gap in gaps)}
    return found | {"bits_per_byte_difference": described(paired) | counts}


def _bit_shares(results: list[TextResult]) -> list[float]:
    held = [result for result in results if result.bytes]
    return ratio_shares([result.bits_per_byte or 0.0 for result in held], [result.bytes for result in held])


def _exp(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))  # JSON has no infinity
