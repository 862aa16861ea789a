"""Writes a trained model as a folder that plain transformers or PEFT loads."""

import copy
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import GenerationConfig

from sealrun.data.tools import load_tools
from sealrun.errors import InputError
from sealrun.models.adapters import can_save_adapter, save_adapter
from sealrun.models.card import model_card
from sealrun.plans.pins import ORIGIN_FILE
from sealrun.plans.plan import Plan
from sealrun.storage import Json, hash_file, write_json, write_text

FORMAT = 1
_PROBE_TEXT = 'Which tool books a table for 2 at 19:30? {"name": "book", "arguments": {"seats": 2}}'
_PROBE_TOKENS = 32


def save_model(
    model: Any, tokenizer: Any, stop_ids: list[int], folder: Path, *, plan: Plan, weights_sha256: str
) -> None:
    """`model` is a PeftModel or a plain one. The caller stages `folder`."""
    as_adapter = isinstance(model, PeftModel) and can_save_adapter(model, plan.model)
    origin = {
        "format": FORMAT,
        "plan_id": plan.plan_id,
        "weights_sha256": weights_sha256,
        "lineage": plan.lineage,
        "folder": str(plan.folder / "model"),
        "base": plan.model.weights.identity if plan.model.weights else None,
        "method": plan.recipe.method,
        "prompts": _prompt_settings(plan),
        "probe": _probe(model, tokenizer),
    }
    folder.mkdir(parents=True, exist_ok=True)
    # None of the base's sampling settings: by default the model then decodes as it did when it was evaluated.
    generation = GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stop_ids or None,
        pad_token_id=tokenizer.pad_token_id if tokenizer.pad_token_id is not None else next(iter(stop_ids), None),
    )
    if as_adapter:
        save_adapter(model, plan.model, folder)
        generation.save_pretrained(folder)
    else:
        save_whole(
            copy.deepcopy(model).merge_and_unload() if isinstance(model, PeftModel) else model, generation, folder
        )
    tokenizer.save_pretrained(folder)
    write_json(folder / ORIGIN_FILE, origin)
    write_text(folder / "README.md", model_card(plan, origin, adapter=as_adapter))


def save_whole(model: Any, generation: Any, folder: Path) -> None:
    own, model.generation_config = model.generation_config, generation
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own


def probe_logprobs(model: Any, ids: list[int]) -> list[float]:
    """The log-probability of each token after the first, by the model's ordinary forward pass."""
    was_training = model.training
    tokens = torch.tensor([ids], device=model.device)
    try:
        with torch.no_grad():
            logits = model.eval()(input_ids=tokens, use_cache=False).logits[0, :-1].float()
    finally:
        model.train(was_training)
    return list(logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].tolist())


def _probe(model: Any, tokenizer: Any) -> Json:
    """How the model behaved while it was still in memory. An export is held to this."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _PROBE_TOKENS
    ids = tokenizer.encode(_PROBE_TEXT, add_special_tokens=False)[: min(_PROBE_TOKENS, context)]
    return {"ids": ids, "logprobs": probe_logprobs(model, ids)}


def _prompt_settings(plan: Plan) -> Json:
    """What `eval` and `generate` default to, so that the model is prompted as it was trained."""
    data = plan.recipe.data
    planned = plan.stages[0].files.get(data.tools or "")
    if data.tools and planned and (not Path(data.tools).is_file() or hash_file(Path(data.tools)) != planned):
        raise InputError(f"{data.tools} changed after planning. Put it back, and run the same command again.")
    return {
        "tools": load_tools(Path(data.tools)) if data.tools else None,
        "system": data.system,
        "columns": data.columns,
        "template_kwargs": plan.recipe.chat_template_kwargs.model_dump(exclude_none=True),
        "plain_text": data.plain_text,
    }
