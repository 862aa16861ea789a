"""Speech: rows of text and audio, a pinned codec, and a fixed form of prompt."""

from functools import cached_property

from sealrun.data.dataset import Dataset, open_source
from sealrun.data.overlap import shared_keys
from sealrun.data.settings import Source
from sealrun.data.speech import Spoken, Utterance
from sealrun.errors import InputError
from sealrun.plans.codecs import FORMAT, Codec, pin_codec, saved_speech
from sealrun.plans.difference import differences
from sealrun.plans.methods.base import Method
from sealrun.plans.pins import ModelPin
from sealrun.plans.plan import Details, SpokenPrompt
from sealrun.plans.speech import SpeechSettings

_EXAMPLES = 5
_USAGE = """```
sealrun speak FOLDER "Hello." -o hello.wav
```

transformers loads only its backbone. The talker is `talker.safetensors`, and `speech.json` names the codec
and what a prompt must hold."""


class Speech(Method):
    objective = "sealrun.training.objectives.speech:Speech"
    measurer = "sealrun.models.speech.measuring:Utterances"
    keys = frozenset({"speech"})
    usage = _USAGE

    @property
    def settings(self) -> SpeechSettings:
        return self.recipe.speech or SpeechSettings()

    def check(self, global_batch_size: int) -> None:
        if self.recipe.evaluation and self.recipe.evaluation.scorer:
            raise InputError(
                "A speech run measures its held-out loss, and has no evaluation.scorer. Remove it, and score the "
                "finished run with `sealrun eval RUN --data FILE --scorer wer`."
            )

    @cached_property
    def codec(self) -> Codec:
        ours, commit = self.settings.codec, None
        if self.earlier and self.earlier.details.codec:
            theirs = (self.earlier.recipe.speech or SpeechSettings()).codec
            if (ours.name, ours.revision) == (theirs.name, theirs.revision):
                commit = self.earlier.details.codec.get("commit")
        return pin_codec(ours, commit)

    @property
    def _shape(self) -> Spoken:
        return Spoken(self.codec.code_format, list(self.settings.fields))

    def open(self, source: Source) -> Dataset[Utterance]:
        return open_source(source, self.recipe.data, self.for_training(self._shape), self.label)

    def open_evaluation(self, source: Source) -> Dataset[Utterance]:
        return open_source(source, self.recipe.data, self._shape.without_switches(), self.label)

    def audio_hours(self, rows: Dataset[Utterance]) -> float:
        return rows.seconds / 3600

    def details(self, model: ModelPin) -> Details:
        talker = self.settings.talker.model_dump(exclude_defaults=True)
        if saved := saved_speech(model):
            had = {"codec": saved.codec.identity, "talker": saved.talker.model_dump()}
            wanted = {"codec": self.codec.identity, "talker": saved.talker.model_dump() | talker}
            if changes := differences(had, wanted):
                raise InputError(
                    "\n  ".join(["The model already speaks, and its talker goes on, but speech differs:", *changes])
                    + "\nSet those keys as the model has them."
                )
        prompt = SpokenPrompt(format=FORMAT, fields=self.settings.fields)
        return Details(codec=self.codec.identity, prompt=prompt, talker=talker)

    def shared_prompts(self, rows: Dataset[Utterance], evaluation: Dataset[Utterance]) -> tuple[int, list[str]]:
        """A text that is said anew is fair to hold out. Only the same recording is not."""
        pairs = shared_keys(rows, evaluation)
        lines = [f"{evaluation[a].place} and {rows[b].place}: the same recording" for a, b in pairs[:_EXAMPLES]]
        return len(pairs), lines
