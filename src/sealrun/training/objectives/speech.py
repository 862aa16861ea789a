"""Speech: a backbone reads a prompt and the frames so far, and a talker predicts the codes of the next frame."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from sealrun.compute.layers import take_over
from sealrun.compute.linear import tune_linears
from sealrun.compute.network import SAFE_TOKENS
from sealrun.compute.passes import Passes
from sealrun.data.dataset import Dataset
from sealrun.data.order import Order
from sealrun.data.problems import check_rows
from sealrun.data.speech import Clip, Utterance
from sealrun.models.fit import Fit, length_limits
from sealrun.models.speech.codecs import Coder
from sealrun.models.speech.prompts import Example, Prompter
from sealrun.models.speech.saving import fresh_talker, save_speech_model, saved_talker
from sealrun.models.speech.voice import Voice, speech_loss
from sealrun.plans.codecs import planned_codec, saved_speech
from sealrun.plans.speech import SpeechSettings
from sealrun.runs.interfaces import Choices
from sealrun.storage import Json
from sealrun.tokens.overlong import SPEECH, Limit
from sealrun.tokens.rendering import load_tokenizer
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
        for rows in self.inputs.all if setting.earlier is None else ():
            check_rows(rows, lambda row: self.prompter.problem(row.prompt))
        limit = Limit(self.recipe.data.overlong, *length_limits(self.plan, run_context(setting)), wording=SPEECH)
        self._read: set[int] = set()
        """The tokens of the prompts that this worker has measured."""
        self.dropped = [self._overlong(rows, limit) for rows in self.inputs.all]
        """For each stage, and then for the held-out rows."""
        self.orders = [
            Order(rows, self.plan.order_seed, n, dropped=self.dropped[n]) for n, rows in enumerate(self.inputs.stages)
        ]
        if count := self.summary()["dropped_rows"]:
            setting.note("overlong", f"Rows dropped as longer than {limit.max_length:,} positions: {count:,}.")
        usages = self.workers.gather(Usage(self._read.intersection(tokenizer.added_tokens_decoder), set()))
        self.source = ModelSource(setting, Fit(self.plan, tokenizer, [], usages))
        self._load_voice()  # first, so that a wrong model is refused before hours of encoding
        self._encode_ahead()

    def prepare(self, step: int, stage: int, rows: list[int]) -> Work:
        utterances, kept = self.inputs.stages[stage], [row for row in rows if row not in self.dropped[stage]]
        frames = sum(each(self.workers, kept, lambda share: [utterances[row].clip.frames for row in share]))
        return self._work(utterances, kept, frames)

    def evaluate(self) -> dict[str, float]:
        held_out, (kept, dropped) = self.inputs.evaluation, self.setting.held_out(self.dropped[-1])
        assert held_out is not None
        sums = measure(self.workers, self._work(held_out, kept, 1))
        loss = speech_loss(sums["stop"], sums["codes"], int(sums["frames"]), len(kept))
        return {"eval_loss": loss, "eval_rows": len(kept), "eval_rows_dropped": dropped}

    def export(self, folder: Path, weights_sha256: str) -> None:
        model = self.source.restored(self.model, self.workers)
        if self.workers.rank == 0:
            save_speech_model(model, self.voice.talker, self.source.tokenizer, folder, self.plan, weights_sha256)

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

    def _work(self, utterances: Dataset[Utterance], kept: list[int], frames: int) -> Work:
        def examples(share: Sequence[int]) -> list[Example]:
            return [self.prompter.example(row.prompt, row.clip) for row in map(utterances.__getitem__, share)]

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
        def positions(row: Utterance) -> int:
            self._read.update(tokens := self.prompter.tokens(row.prompt))
            return len(tokens) + row.clip.frames

        def too_long(share: Sequence[int]) -> list[tuple[int, int]]:
            return [(number, length) for number in share if (length := positions(rows[number])) > limit.room]

        lengths = dict(each(self.workers, range(len(rows)), too_long))
        return limit.dropped_of(rows, lengths)

    def _encode_ahead(self) -> None:
        """The workers share out the recordings that the plan will show, so that no update has to wait for one."""
        lacking = {clip.sha256: clip for clip in self._own_clips() if not self.coder.has_codes(clip)}
        if count := sum(self.workers.gather(len(lacking))):
            self.setting.notify("encoding", f"Encoding {count:,} recordings, which the cache then keeps.")
        self.workers.together(lambda: sum(len(self.coder.codes(clip)) for clip in lacking.values()))
        self.coder.unload()

    def _own_clips(self) -> Iterator[Clip]:
        for number, rows in enumerate(self.inputs.all):
            for row in self.workers.own_part(self._shown(number, len(rows))):
                if row not in self.dropped[number]:
                    utterance = rows[row]
                    yield from filter(None, (utterance.prompt.reference, utterance.clip))

    def _shown(self, stage: int, rows: int) -> Sequence[int]:
        if stage == len(self.plan.stages) or (shown := self.plan.stages[stage].presentations) >= rows:
            return range(rows)
        return sorted(set(self.orders[stage].update(range(shown))))
