"""Writes the model that a run would have exported at a checkpoint, on one process and without training's set-up."""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor

from sealrun.errors import InputError
from sealrun.integrations.restoring import require_restored
from sealrun.models.export import save_model
from sealrun.models.fit import Fit
from sealrun.models.loading import HOST
from sealrun.models.speech.saving import fresh_talker, save_speech_model, saved_talker
from sealrun.models.speech.voice import Voice
from sealrun.plans.codecs import planned_codec, saved_speech
from sealrun.plans.inputs import Inputs, planned_inputs
from sealrun.plans.methods.table import spec_of
from sealrun.plans.plan import Plan
from sealrun.plans.speech import SpeechSettings
from sealrun.runs.interfaces import Choices, say_nothing
from sealrun.tokens.corpus import corpus_stop_ids
from sealrun.tokens.rendering import load_renderer, load_tokenizer, plan_renderer
from sealrun.tokens.usage import Usage
from sealrun.training.objective import Setting
from sealrun.training.shards import Saved
from sealrun.training.source import ModelSource
from sealrun.training.weights import hash_weights
from sealrun.training.workers import Workers


class Checkpoint(Saved):
    """Its files are mapped when it is opened, and so stay readable if the run prunes them."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        super().__init__(folder, Workers(HOST))
        self.plan, self._trainers = plan, dict[str, Tensor]()
        if plan.recipe.runtime.engine != "sealrun":
            for path in folder.glob("*model*.safetensors"):
                self._trainers |= load_file(path)

    @torch.no_grad()
    def restore(self, model: Any, parameters: Iterable[tuple[str, Tensor]]) -> str:
        """Sets the trained ones of `parameters`, and gives their hash. Decentralized workers give their mean."""
        weights = {name: value for name, value in parameters if value.requires_grad}
        if self._trainers:
            self._restore_trainers(model)
        elif decentralized := self.plan.recipe.decentralized:
            for name, weight in weights.items():
                stack = weight.new_empty(decentralized.num_models, *weight.shape)
                self.fill({f"worker-{worker}/weight/{name}": own for worker, own in enumerate(stack)})
                weight.copy_(stack.sum(0) / len(stack))
        else:
            self.fill({f"weight/{name}": weight for name, weight in weights.items()})
        return hash_weights(weights)

    def _restore_trainers(self, model: Any) -> None:
        if self.plan.recipe.lora:  # a Trainer may have saved the frozen embeddings too, rounded
            trained = get_peft_model_state_dict(model, save_embedding_layers=False)
            set_peft_model_state_dict(model, {name: self._trainers[name] for name in trained.keys() & self._trainers})
        else:
            model.load_state_dict(self._trainers, strict=False)
        require_restored(SimpleNamespace(model=model, is_deepspeed_enabled=False, is_fsdp_enabled=False), self.folder)


def write_model(plan: Plan, choices: Choices, saved: Checkpoint, folder: Path) -> None:
    with torch.random.fork_rng([]):
        (_write_speech_model if plan.details.codec else _write_language_model)(plan, choices, saved, folder)


def _write_language_model(plan: Plan, choices: Choices, saved: Checkpoint, folder: Path) -> None:
    if spec_of(plan.recipe).conversations:
        tokenizer, stop_ids = _as_rendered(plan, choices)
    else:
        stop_ids = corpus_stop_ids(plan, tokenizer := load_tokenizer(plan.model))
    only_adapter = bool(plan.recipe.lora) and not plan.model.adapter
    model = _source(plan, choices, saved, tokenizer, stop_ids).load(HOST, narrow=only_adapter)
    sha256 = saved.restore(model, model.named_parameters("model"))  # as `Network` names them
    save_model(model, tokenizer, stop_ids, folder, plan=plan, weights_sha256=sha256, tools=choices.tools)


def _write_speech_model(plan: Plan, choices: Choices, saved: Checkpoint, folder: Path) -> None:
    recipe, tokenizer = plan.recipe, load_tokenizer(plan.model)
    model = _source(plan, choices, saved, tokenizer, []).load(HOST)
    causal_lm = model.get_base_model() if recipe.lora else model
    if earlier := saved_speech(plan.model):
        talker = saved_talker(causal_lm, earlier, plan.model)
    else:
        talker = fresh_talker(causal_lm, (recipe.speech or SpeechSettings()).talker, planned_codec(plan), recipe.seed)
    sha256 = saved.restore(model, Voice(causal_lm, talker).named_parameters())
    save_speech_model(model, talker, tokenizer, folder, plan, sha256)


def _source(plan: Plan, choices: Choices, saved: Checkpoint, tokenizer: Any, stop_ids: list[int]) -> ModelSource:
    """Of the rows, the model's shape depends only on the tokens that it had to gain, and the run recorded those."""
    setting = Setting(plan, Inputs([], None), saved.workers, choices, say_nothing)
    return ModelSource(setting, Fit(plan, tokenizer, stop_ids, [Usage(set(choices.token_rows), set())]))


def _as_rendered(plan: Plan, choices: Choices) -> tuple[Any, list[int]]:
    """The tokenizer with the template that was trained, and its stop tokens."""
    if choices.uses_tools is None:
        try:
            inputs = planned_inputs(plan)
        except InputError as error:
            raise InputError(
                f"{plan.folder} is from a release that did not record its chat template, so its rows are needed to "
                f"work that out.\n{error}"
            ) from error
        renderer = plan_renderer(plan, inputs)
    else:
        renderer = load_renderer(
            plan.model,
            template_kwargs=plan.recipe.chat_template_kwargs.model_dump(exclude_none=True),
            plain_text=plan.recipe.data.plain_text,
            uses_tools=choices.uses_tools,
        )
    return renderer.tokenizer, renderer.stop_ids
