"""Speech: a backbone reads a prompt and the frames so far, and a talker predicts the codes of the next frame."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor

from sealrun.compute.layers import take_over
from sealrun.compute.linear import tune_linears
from sealrun.compute.network import SAFE_TOKENS
from sealrun.compute.passes import Passes
from sealrun.data.dataset import Dataset
from sealrun.data.order import Order
from sealrun.data.speech import Clip, Utterance
from sealrun.models.fit import Fit, length_limits
from sealrun.models.speech.codecs import Coder
from sealrun.models.speech.measuring import manifest_key, measures
from sealrun.models.speech.prompts import Example, Prompter
from sealrun.models.speech.saving import fresh_talker, save_speech_model, saved_talker
from sealrun.models.speech.voice import Voice, speech_loss
from sealrun.plans.codecs import planned_codec, saved_speech
from sealrun.plans.speech import SpeechSettings
from sealrun.runs.interfaces import Choices
from sealrun.storage import Json
from sealrun.tokens.overlong import SPEECH, Limit
from sealrun.tokens.rendering import load_tokenizer
from sealrun.tokens.sharing import refuse_rows
from sealrun.tokens.usage import Usage
from sealrun.training.executor import Outcome, Sums, Work, each, measure
from sealrun.training.footprint import Demand, require_room
from sealrun.training.objective import Objective, Setting
from sealrun.training.scaling import compute_dtype
from sealrun.training.source import ModelSource, run_context


class Speech(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.recipe, tokenizer = self.plan.recipe, load_tokenizer(self.plan.model)
        self.coder = Coder(planned_codec(self.plan), self.workers.device)
        self.prompter = Prompter(tokenizer, self.coder)
        limit = Limit(self.recipe.data.overlong, *length_limits(self.plan, run_context(setting)), wording=SPEECH)
        self._read: set[int] = set()
        """The added tokens that the prompts hold."""
        self._key = manifest_key(tokenizer)
        self.dropped = [self._overlong(rows, limit) for rows in self.inputs.all]
        """For each stage, and then for the held-out rows."""
        self.orders = [
            Order(rows, self.plan.order_seed, n, dropped=self.dropped[n]) for n, rows in enumerate(self.inputs.stages)
        ]
        if count := self.summary()["dropped_rows"]:
            setting.note("overlong", f"Rows dropped as longer than {limit.max_length:,} positions: {count:,}.")
        self.source = ModelSource(setting, Fit(self.plan, tokenizer, [], [Usage(self._read, set())]))
        self._load_voice()  # first, so that a wrong model is refused before hours of encoding
        self._encode_ahead()

    def prepare(self, step: int, stage: int, rows: list[int]) -> Work:
        utterances, kept = self.inputs.stages[stage], [row for row in rows if row not in self.dropped[stage]]
        read = cache(utterances.__getitem__)  # the passes have the same shares, and so the same rows
        frames = sum(each(self.workers, kept, lambda share: [read(row).clip.frames for row in share]))
        return self._work(read, kept, frames)

    def evaluate(self) -> dict[str, float]:
        held_out, (kept, dropped) = self.inputs.evaluation, self.setting.held_out(self.dropped[-1])
        assert held_out is not None
        sums = measure(self.workers, self._work(held_out.__getitem__, kept, 1))
        loss = speech_loss(sums["stop"], sums["codes"], int(sums["frames"]), len(kept))
        return {"eval_loss": loss, "eval_rows": len(kept), "eval_rows_dropped": dropped}

    def export(self, folder: Path, weights_sha256: str) -> None:
        model = self.source.restored(self.model, self.workers)
        if self.workers.rank == 0:
            plan = self.setting.plan_so_far
            save_speech_model(model, self.voice.talker, self.source.tokenizer, folder, plan, weights_sha256)

    def summary(self) -> Json:
        return {"dropped_rows": sum(map(len, self.dropped[: len(self.plan.stages)]))}

    def _load_voice(self) -> None:
        training = self.recipe.training
        dtype = compute_dtype(training, self.workers.device)
        require_room(self.setting, Demand(self.recipe.runtime.max_tokens_per_pass or SAFE_TOKENS, 0))
        self.model = self.source.load(self.workers.device, dtype)
        causal_lm = self.model.get_base_model() if self.recipe.lora else self.model
        if saved := saved_speech(self.plan.model):
            talker = saved_talker(causal_lm, saved, self.plan.model)
        else:
            settings = (self.recipe.speech or SpeechSettings()).talker
            talker = fresh_talker(causal_lm, settings, self.coder.codec, self.recipe.seed)
        self.module = self.voice = Voice(causal_lm, talker, dtype=dtype)
        take_over(causal_lm, recompute=training.gradient_checkpointing)
        tune_linears(self.voice)
        self.pass_tokens = self.recipe.runtime.max_tokens_per_pass or SAFE_TOKENS
        self.setting.choices = Choices(path="plain", pass_tokens=self.pass_tokens, **self.source.choices)

    def _work(self, read: Callable[[int], Utterance], kept: list[int], frames: int) -> Work:
        def examples(share: Sequence[int]) -> list[Example]:
            return [self.prompter.example(row.prompt, row.clip) for row in map(read, share)]

        def loss(held: list[Example], losses: Tensor) -> dict[str, Tensor | float]:
            stop, codes = losses
            sizes = {"frames": sum(one.frames for one in held), "tokens": sum(len(one.tokens) for one in held)}
            return {"loss": speech_loss(stop, codes, frames, len(kept)), "stop": stop, "codes": codes, **sizes}

        def outcome(sums: Sums) -> Outcome:
            if not frames:
                return Outcome(0.0, 0)
            parts = {"stop_loss": sums["stop"] / (frames + len(kept)), "code_loss": sums["codes"] / frames}
            total = speech_loss(sums["stop"], sums["codes"], frames, len(kept))
            return Outcome(total, int(sums["tokens"]), parts | {"frames": frames})

        return Work(kept, examples, lambda held: Passes(self._passes(held)), loss, outcome)

    def _passes(self, examples: list[Example]) -> Iterator[tuple[list[Example], Tensor] | None]:
        left = len(examples)
        for held, losses in self.voice.passes(self.pass_tokens, self.recipe.runtime.max_examples_per_pass, examples):
            if not (left := left - len(held)):
                yield None
            yield held, losses

    def _overlong(self, rows: Dataset[Utterance], limit: Limit) -> set[int]:
        lengths: dict[int, int] = {}
        for part, span in zip(rows.parts, rows.spans, strict=True):
            lengths |= {span[row]: length for row, length in self._longer_than(limit.room, part)}
        return limit.dropped_of(rows, lengths)

    def _longer_than(self, room: float, rows: Dataset[Utterance]) -> list[tuple[int, int]]:
        """Those rows' numbers and lengths. Unless a manifest has them, the workers share out reading every row."""
        if manifest := rows.sealed:
            for note in manifest.notes_if_stale(self._key):
                self.setting.note("manifest", note)
            if facts := manifest.measured(self._key):
                self._read.update(facts["read"])
                lengths = manifest.lengths() if facts["longest"] > room else np.zeros(0)
                return [(row, int(lengths[row])) for row in np.flatnonzero(lengths > room).tolist()]

        def own_part() -> tuple[list[tuple[int, int]], set[int], list[tuple[str, str]]]:
            own = self.workers.own_part(range(len(rows)))
            found = measures(self.prompter, map(rows.__getitem__, own), screens=self.setting.earlier is None)
            return [pair for pair in zip(own, found.lengths, strict=True) if pair[1] > room], *found[1:]

        overlong, added, problems = zip(*self.workers.together(own_part), strict=True)
        refuse_rows(chain.from_iterable(problems))
        self._read.update(*added)
        return list(chain.from_iterable(overlong))

    def _encode_ahead(self) -> None:
        """The workers share out the recordings that the plan will show, so that no update has to wait for one."""
        lacking = {clip.sha256: clip for clip in self._own_clips() if not self.coder.has_codes(clip)}
        if count := sum(self.workers.gather(len(lacking))):
            self.setting.notify("encoding", f"Encoding {count:,} recordings, which the cache then keeps.")
        self.workers.together(lambda: sum(len(self.coder.codes(clip)) for clip in lacking.values()))
        self.coder.unload()

    def _own_clips(self) -> Iterator[Clip]:
        """A manifest's recordings are encoded when they are first shown, since finding them would mean reading all."""
        for number, rows in enumerate(self.inputs.all):
            for row in self.workers.own_part(self._shown(number, rows)):
                if row not in self.dropped[number]:
                    utterance = rows[row]
                    yield from filter(None, (utterance.prompt.reference, utterance.clip))

    def _shown(self, stage: int, rows: Dataset[Utterance]) -> Sequence[int]:
        """Of the rows that are in no manifest."""
        spans = zip(rows.parts, rows.spans, strict=True)
        plain = [span for part, span in spans if not part.sealed]
        if (
            plain
            and stage < len(self.plan.stages)
            and (shown := self.plan.stages[stage].presentations) < sum(map(len, plain))
        ):
            return sorted(
                {row for row in self.orders[stage].update(range(shown)) if any(row in span for span in plain)}
            )
        return array("Q", chain.from_iterable(plain))
