"""Speech: a backbone reads a prompt and the frames so far, and a talker predicts the codes of the next frame."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from sealrun.data.dataset import Dataset
from sealrun.data.speech import Clip, Utterance
from sealrun.errors import InputError
from sealrun.models.loading import recompute_activations
from sealrun.models.speech.codecs import Coder
from sealrun.models.speech.prompts import Prompter, cut_passes
from sealrun.models.speech.saving import fresh_talker, save_speech_model, saved_talker
from sealrun.models.speech.voice import Voice, speech_loss
from sealrun.plans.codecs import planned_codec, saved_speech
from sealrun.plans.inputs import row_at
from sealrun.plans.speech import SpeechSettings
from sealrun.storage import Json
from sealrun.tokens.rendering import load_tokenizer
from sealrun.training.objectives.base import Outcome, Setting
from sealrun.training.objectives.language import LanguageObjective

_TOKENS_PER_PASS = 2048
_ROWS_AT_ONCE = 256


class Speech(LanguageObjective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.tokenizer, self.stop_ids = load_tokenizer(self.plan.model), []
        self.coder = Coder(planned_codec(self.plan), self.workers.device)
        self.prompter = Prompter(self.tokenizer, self.coder)
        self.length_limit = self.max_length()
        self.dropped = [self._overlong(rows) for rows in self.inputs.all]
        """For each stage, and then for the held-out rows."""
        if self.first_start and (count := self.summary()["dropped_rows"]):
            self.notify("overlong", f"Rows dropped as longer than {self.length_limit:,} positions: {count:,}.")
        self._load_voice()  # first, so that a wrong model is refused before hours of encoding
        self._encode_ahead()

    def backward(self, step: int, stage: int, rows: list[int]) -> Outcome:
        kept = [row for row in rows if row not in self.dropped[stage]]
        utterances = [self.inputs.stages[stage][row] for row in self.workers.share(kept)]
        frames = sum(self.workers.gather(sum(row.clip.frames for row in utterances)))
        if not frames:
            return Outcome(0.0, 0)
        stop, codes, tokens = self._summed(self._passes(utterances, frames, len(kept)))
        parts = {"stop_loss": stop / (frames + len(kept)), "code_loss": codes / frames, "frames": frames}
        return Outcome(speech_loss(stop, codes, frames, len(kept)), int(tokens), parts)

    def evaluate(self) -> dict[str, float]:
        held_out, dropped = self.inputs.evaluation, self.dropped[-1]
        assert held_out is not None
        kept = [row for row in range(len(held_out)) if row not in dropped]
        share, sums = self.workers.share(kept), [0.0] * 4
        for start in range(0, len(share), _ROWS_AT_ONCE):
            rows = [held_out[row] for row in share[start : start + _ROWS_AT_ONCE]]
            found = [*self._passes(rows, 1, 1), sum(row.clip.frames for row in rows)]
            sums = [a + b for a, b in zip(sums, found, strict=True)]
        stop, codes, _, frames = self._summed(sums)
        loss = speech_loss(stop, codes, int(frames), len(kept))
        return {"eval_loss": loss, "eval_rows": len(kept), "eval_rows_dropped": len(dropped)}

    def export(self, folder: Path, weights: Mapping[str, Tensor], weights_sha256: str) -> None:
        if self.workers.rank == 0:
            model = self.model.to(self.workers.device)  # its text head has waited on the CPU
            save_speech_model(model, self.voice.talker, self.tokenizer, folder, self.plan, weights_sha256)

    def summary(self) -> Json:
        return {"dropped_rows": sum(map(len, self.dropped[: len(self.plan.stages)]))}

    def _load_voice(self) -> None:
        self.model = self.fresh_model()
        causal_lm = self.model.get_base_model() if self.recipe.lora else self.model
        if saved := saved_speech(self.plan.model):
            talker = saved_talker(causal_lm, saved, self.plan.model)
        else:
            settings = (self.recipe.speech or SpeechSettings()).talker
            talker = fresh_talker(causal_lm, settings, self.coder.codec, self.recipe.seed)
        self.module = self.voice = Voice(causal_lm, talker).to(self.workers.device)
        if self.recipe.training.gradient_checkpointing:
            recompute_activations(causal_lm)
        self.choices = self.choices.model_copy(update={"path": "plain"})

    def _passes(self, utterances: list[Utterance], frames: int, rows: int) -> list[float]:
        """This worker's two summed losses and its positions. In training, it adds to the gradient too."""
        runtime = self.recipe.runtime
        examples = [self.prompter.example(row.prompt, row.clip) for row in utterances]
        sums = torch.zeros(2, dtype=torch.float64, device=self.workers.device)
        for held in cut_passes(
            examples, runtime.max_tokens_per_pass or _TOKENS_PER_PASS, runtime.max_examples_per_pass
        ):
            with torch.autocast(self.workers.device.type, torch.bfloat16, enabled=self.recipe.training.bf16):
                stop, codes = self.voice(held)
            if torch.is_grad_enabled():
                speech_loss(stop, codes, frames, rows).backward()
            sums += torch.stack([stop, codes]).detach()
        return [*sums.tolist(), sum(len(example.tokens) for example in examples)]

    def _summed(self, values: list[float]) -> list[float]:
        return [math.fsum(column) for column in zip(*self.workers.gather(values), strict=True)]

    def _overlong(self, rows: Dataset[Utterance]) -> set[int]:
        if (limit := self.length_limit) is None:
            return set()
        share = ((number, rows[number]) for number in self.workers.share(range(len(rows))))
        lengths = ((number, len(self.prompter.tokens(row.prompt)) + row.clip.frames) for number, row in share)
        shares = self.workers.gather([(number, length) for number, length in lengths if length > limit])
        overlong = dict(pair for pairs in shares for pair in pairs)
        if overlong and (self.recipe.data.overlong == "error" or len(overlong) == len(rows)):
            first, more = min(overlong), f" ({len(overlong) - 1:,} more rows too)" * (len(overlong) > 1)
            otherwise = 'set data.overlong to "drop"' if len(overlong) < len(rows) else "cut the recordings: none fits"
            raise InputError(
                f"{rows[first].place}: the prompt and its frames take {overlong[first]:,} positions, and "
                f"training.max_length is {limit:,}{more}.\nRaise it to {max(overlong.values()):,}, or {otherwise}."
            )
        return set(overlong)

    def _encode_ahead(self) -> None:
        """The workers share out the recordings that the plan will show, so that no update has to wait for one."""
        lacking = {clip.sha256: clip for clip in self._own_clips() if not self.coder.has_codes(clip)}
        if count := sum(self.workers.gather(len(lacking))):
            self.notify("encoding", f"Encoding {count:,} recordings, which the cache then keeps.")
        self.workers.together(lambda: sum(len(self.coder.codes(clip)) for clip in lacking.values()))
        self.coder.unload()

    def _own_clips(self) -> Iterator[Clip]:
        for number, rows in enumerate(self.inputs.all):
            for row in self.workers.share(self._shown(number, len(rows))):
                if row not in self.dropped[number]:
                    utterance = rows[row]
                    yield from filter(None, (utterance.prompt.reference, utterance.clip))

    def _shown(self, stage: int, rows: int) -> Sequence[int]:
        if stage == len(self.plan.stages) or (shown := self.plan.stages[stage].presentations) >= rows:
            return range(rows)
        return [row_at(place, rows, self.recipe.seed, stage) for place in range(shown)]
