"""Writes a trained model as a folder that plain transformers or PEFT loads."""

import copy
import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig

from sealrun.data.tools import load_tools
from sealrun.errors import InputError
from sealrun.models.adapters import CONFIG_FILE, WEIGHTS_FILE, can_save_adapter, save_adapter
from sealrun.models.card import model_card
from sealrun.models.fingerprint import check_reloaded, fingerprint
from sealrun.models.loading import choose_device, load_model
from sealrun.models.lora import merge_adapter
from sealrun.plans.methods.table import spec_of
from sealrun.plans.origin import ORIGIN_FILE, Origin, Prompts
from sealrun.plans.pins import ModelPin
from sealrun.plans.plan import Plan
from sealrun.storage import hash_file, read_json, write_json, write_text
from sealrun.tokens.rendering import Renderer


def save_model(
    model: Any, tokenizer: Any, stop_ids: list[int], folder: Path, *, plan: Plan, weights_sha256: str
) -> None:
    """`model` is a PeftModel or a plain one. The caller stages `folder`."""
    as_adapter = isinstance(model, PeftModel) and can_save_adapter(model, plan.model)
    origin = Origin(
        plan_id=plan.plan_id,
        weights_sha256=weights_sha256,
        lineage=plan.lineage,
        folder=str(plan.folder / "model"),
        base=plan.model.weights.identity if plan.model.weights else None,
        method=plan.recipe.method,
        prompts=_prompts(plan),
        fingerprint=fingerprint(model, tokenizer, stop_ids),
    )
    folder.mkdir(parents=True, exist_ok=True)
    generation = generation_config(tokenizer, stop_ids)
    if as_adapter:
        save_adapter(model, plan.model, folder)
        generation.save_pretrained(folder)
    else:
        save_whole(merge_adapter(copy.deepcopy(model)) if isinstance(model, PeftModel) else model, generation, folder)
    tokenizer.save_pretrained(folder)
    write_json(folder / ORIGIN_FILE, origin.model_dump())
    write_text(folder / "README.md", model_card(plan, origin, adapter=as_adapter))


def generation_config(tokenizer: Any, stop_ids: list[int]) -> Any:
    """None of the base's sampling settings: by default the model then decodes as it did when it was evaluated."""
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=tokenizer.pad_token_id if tokenizer.pad_token_id is not None else next(iter(stop_ids), None),
    )


def save_whole(model: Any, generation: Any, folder: Path) -> None:
    own, model.generation_config = model.generation_config, generation
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own


def _prompts(plan: Plan) -> Prompts:
    data = plan.recipe.data
    planned = plan.stages[0].files.get(data.tools or "")
    if data.tools and planned and (not Path(data.tools).is_file() or hash_file(Path(data.tools)) != planned):
        raise InputError(f"{data.tools} changed after planning. Put it back, and run the same command again.")
    return Prompts(
        tools=load_tools(Path(data.tools)) if data.tools else None,
        system=data.system,
        columns=data.columns,
        template_kwargs=plan.recipe.chat_template_kwargs.model_dump(exclude_none=True),
        plain_text=spec_of(plan.recipe).plain_text,
    )


def write_export(pin: ModelPin, plan: Plan, folder: Path, *, merge: bool, destination: Path) -> float:
    """Makes `folder`, which is to become `destination`, from a run's model. Returns what `check_reloaded` does."""
    assert pin.weights is not None and pin.origin is not None
    source = pin.adapter or pin.weights
    with source.opened() as run_model:
        shutil.copytree(run_model, folder, copy_function=shutil.copyfile)
    origin = pin.origin.model_copy(update={"folder": str(destination)})
    if pin.adapter and merge:
        model = load_model(pin, choose_device(use_cpu=True))
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            (folder / name).unlink()
        save_whole(model, GenerationConfig.from_pretrained(folder), folder)
        del model  # the check loads a second copy
        write_text(folder / "README.md", model_card(plan, origin, adapter=False))
    elif pin.adapter:
        with pin.weights.opened():  # fetches a Hub base; a local one may have moved along with the run
            config = read_json(folder / CONFIG_FILE) | {"base_model_name_or_path": pin.weights.name}
        write_json(folder / CONFIG_FILE, config)
    write_json(folder / ORIGIN_FILE, origin.model_dump())
    return check_reloaded(folder, origin.fingerprint)


def write_untrained(pin: ModelPin, renderer: Renderer, folder: Path) -> None:
    """Any model, whole, with the template and stop ids that training would give it."""
    model = load_model(pin, choose_device(use_cpu=True))
    expected = fingerprint(model, renderer.tokenizer, renderer.stop_ids)
    save_whole(model, generation_config(renderer.tokenizer, renderer.stop_ids), folder)
    renderer.tokenizer.save_pretrained(folder)
    del model
    check_reloaded(folder, expected)
