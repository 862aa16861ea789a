"""Whisper, as the judge of what a recording says."""

from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.utils import logging

from sealrun.compute.tree import Tree
from sealrun.data.audio import Sound
from sealrun.errors import InputError
from sealrun.models.loading import choose_device
from sealrun.plans.pins import Pin


class Listener:
    """With `choices`, it says which of them it finds likeliest, and nothing else."""

    def __init__(self, pin: Pin, language: str, choices: list[str] | None) -> None:
        with pin.opened() as folder:
            try:
                processor = WhisperProcessor.from_pretrained(folder, trust_remote_code=False)
                model = WhisperForConditionalGeneration.from_pretrained(
                    folder, dtype=torch.float32, use_safetensors=True
                )
                self.multilingual = model.generation_config.is_multilingual
            except Exception as error:  # another architecture fails in any way
                raise InputError(
                    f"listener.name: {pin.name} does not load as Whisper ({str(error)[:200].strip()}).\n"
                    "Name a model such as openai/whisper-small."
                ) from error
        self.model = model.to(choose_device())
        self.tokenizer, self.features = processor.tokenizer, processor.feature_extractor
        known = [token.strip("<|>") for token in model.generation_config.lang_to_id] if self.multilingual else ["en"]
        if language not in known:
            raise InputError(f'listener.language is "{language}". {pin.name} knows: {", ".join(sorted(known))}.')
        self.language, self.choices = language, choices

    def words(self, text: str) -> list[str]:
        """Without case and punctuation. In English, also with one spelling of numbers and contractions."""
        plain = self.tokenizer.normalize(text) if self.language == "en" else self.tokenizer.basic_normalize(text)
        return list(plain.split())

    @torch.no_grad()
    def hear(self, sound: Sound) -> str:
        samples = sound.converted(self.features.sampling_rate, 1).samples[0]
        # Past its window of 30 seconds, Whisper goes on from its own timestamps.
        long = len(samples) > self.features.n_samples and not self.choices
        options = {"truncation": False, "padding": "longest"} if long else {}
        inputs = self.features(
            samples,
            sampling_rate=self.features.sampling_rate,
            return_tensors="pt",
            return_attention_mask=True,
            **options,
        ).to(self.model.device)
        return self._choose(inputs.input_features, self.choices) if self.choices else self._transcribe(inputs, long)

    def _transcribe(self, inputs: Any, long: bool) -> str:
        task = {"language": self.language, "task": "transcribe"} if self.multilingual else {}
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # it warns of Whisper's own stored settings, on every call
        try:
            ids = self.model.generate(**inputs, **task, return_timestamps=long, do_sample=False, num_beams=1)
        finally:
            logging.set_verbosity(verbosity)
        return str(self.tokenizer.decode(ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)).strip()

    def _choose(self, features: torch.Tensor, choices: list[str]) -> str:
        """All ways to write all choices go through the decoder as one prefix tree."""
        task = [f"<|{self.language}|>", "<|transcribe|>"] if self.multilingual else []
        start = self.tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", *task, "<|notimestamps|>"])
        encode, eos = partial(self.tokenizer.encode, add_special_tokens=False), self.tokenizer.eos_token_id
        written = [
            (choice, [*start, *encode(f" {form}{end}"), eos])
            for choice in choices
            for form in sorted({choice, choice.capitalize(), " ".join(self.words(choice))})
            for end in ("", ".")
        ]
        tree, device = Tree([ids[:-1] for _, ids in written]), self.model.device
        nodes = np.arange(len(tree))
        sees = torch.from_numpy((nodes <= nodes[:, None]) & (nodes[:, None] < tree.ends)).to(device)
        logits = self.model(
            input_features=features,
            decoder_input_ids=torch.tensor([tree.tokens], device=device),
            decoder_position_ids=torch.tensor([tree.depths], device=device),
            decoder_attention_mask=torch.where(sees, 0.0, -torch.inf)[None, None],
            use_cache=False,
        ).logits
        logprobs, totals = logits[0].log_softmax(1).cpu().numpy(), dict.fromkeys(choices, -np.inf)
        for (choice, ids), path in zip(written, tree.paths, strict=True):
            totals[choice] = np.logaddexp(totals[choice], logprobs[path[len(start) - 1 :], ids[len(start) :]].sum())
        return max(choices, key=totals.__getitem__)
