"""Writes a trained model as a folder that plain transformers or PEFT loads."""

import copy
import os
import shutil
from pathlib import Path
from typing import Any, Literal

from peft import PeftModel
from transformers import GenerationConfig

from sealrun.models.adapter_files import CONFIG_FILE, WEIGHTS_FILE, opened_adapter
from sealrun.models.adapters import can_save_adapter, save_adapter
from sealrun.models.card import loading_code, model_card
from sealrun.models.fingerprint import fingerprint, reload
from sealrun.models.gguf.programs import LlamaCpp
from sealrun.models.gguf.writing import write_gguf
from sealrun.models.loading import choose_device, in_four_bits, load_config, load_model, outline
from sealrun.models.lora import merge_adapter
from sealrun.models.quantization.choice import PlainLoading
from sealrun.models.rounding import round_export
from sealrun.models.vocabulary import embedded
from sealrun.models.whole import save_whole
from sealrun.plans.codecs import SPEECH_FILE, planned_codec, relative_codec
from sealrun.plans.methods.table import spec_of
from sealrun.plans.origin import FORMAT, ORIGIN_FILE, Origin, Prompts
from sealrun.plans.pins import ModelPin
from sealrun.plans.plan import Plan
from sealrun.plans.source_prompts import source_prompts, trained_window
from sealrun.storage import Json, read_json, write_json, write_text
from sealrun.tokens.rendering import Renderer, load_tokenizer


def save_model(
    model: Any,
    tokenizer: Any,
    stop_ids: list[int],
    folder: Path,
    *,
    plan: Plan,
    weights_sha256: str,
    tools: list[Json] | None = None,
) -> None:
    """`model` is a PeftModel or a plain one, and `tools` are those that it could call. The caller stages `folder`."""
    as_adapter = isinstance(model, PeftModel) and can_save_adapter(model, plan.model)
    tokenizer = _with_named_templates(tokenizer, plan.model)
    origin = Origin(
        plan_id=plan.plan_id,
        weights_sha256=weights_sha256,
        lineage=plan.lineage,
        path_to_base=_path_to_base(plan.model, plan.folder / "model") if as_adapter else None,
        base=plan.model.weights.identity if plan.model.weights else None,
        quantization=plan.model.quantization if as_adapter else None,
        method=plan.recipe.method,
        reference=_reference(plan),
        window=trained_window(plan),
        prompts=_prompts(plan, tokenizer, tools),
        fingerprint=fingerprint(model, tokenizer, stop_ids),
    )
    folder.mkdir(parents=True, exist_ok=True)
    generation = generation_config(model, tokenizer, stop_ids)
    tokenizer.save_pretrained(folder)
    if as_adapter:
        save_adapter(model, plan.model, folder)
        generation.save_pretrained(folder)
    else:
        merged = merge_adapter(copy.deepcopy(model)) if isinstance(model, PeftModel) else model
        save_whole(merged, generation, plan.model, folder)
    _write_origin(origin, folder)
    _write_card(plan.model, plan, origin, folder, adapter=as_adapter)


def _reference(plan: Plan) -> Literal["base", "other", "none"] | None:
    spec = spec_of(plan.recipe)
    if not (spec.conversations and spec.conversations.has_verdicts):
        return None
    return "none" if not spec.has_reference else "other" if plan.model.adapter else "base"


def generation_config(model: Any, tokenizer: Any, stop_ids: list[int]) -> Any:
    """None of the base's sampling settings: by default the model then decodes as it did when it was evaluated.

    Not temperature 0 either, though vLLM needs that to be greedy: transformers refuses to save it.
    """
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=padding_id(tokenizer, stop_ids, embedded(model)),
    )


def padding_id(tokenizer: Any, stop_ids: list[int], entries: int) -> int | None:
    """A tokenizer is often given a padding token for which its model has no embedding."""
    return next((token for token in (tokenizer.pad_token_id, *stop_ids) if token is not None and token < entries), None)


def _write_card(pin: ModelPin, plan: Plan, origin: Origin, folder: Path, *, adapter: bool, **added: str | None) -> None:
    code = loading_code(load_config(pin), _four_bits(pin, folder) if adapter else None, adapter=adapter)
    write_text(folder / "README.md", model_card(plan, origin, code, adapter=adapter, **added))


def _four_bits(pin: ModelPin, adapter: Path) -> PlainLoading | None:
    if not in_four_bits(pin):
        return None
    saved_modules = read_json(adapter / CONFIG_FILE).get("modules_to_save") or []
    return PlainLoading.of(outline(pin), pin.quantization, saved_modules)


def _with_named_templates(tokenizer: Any, base: ModelPin) -> Any:
    """Training keeps one template, which ends in the text of one of the base's. The base's others go with it."""
    named, trained = load_tokenizer(base).chat_template, tokenizer.chat_template
    if not (isinstance(named, dict) and isinstance(trained, str)):
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = {name: trained if trained.endswith(text) else text for name, text in named.items()}
    tokenizer.chat_template["default"] = trained
    return tokenizer


def _path_to_base(pin: ModelPin, adapter: Path) -> str | None:
    return os.path.relpath(pin.weights.name, adapter) if pin.weights and not pin.weights.commit else None


def _write_origin(origin: Origin, folder: Path) -> None:
    unused = {"folder", *(key for key in ("quantization", "reference", "window") if not getattr(origin, key))}
    write_json(folder / ORIGIN_FILE, origin.model_dump(exclude=unused) | {"format": FORMAT})


def _prompts(plan: Plan, tokenizer: Any, tools: list[Json] | None) -> Prompts:
    data, base = plan.recipe.data, plan.model
    plain_text = data.plain_text
    if not (spec_of(plan.recipe).conversations or plain_text):  # the run taught no way of prompting
        if base.origin:
            return base.origin.prompts
        plain_text = not (base.weights and tokenizer.chat_template)
    sources = [each.model_copy(update={"tools": tools or each.tools}) for each in source_prompts(plan)]
    main, *others = sources
    return Prompts(
        **main.model_dump(exclude={"name"}),
        sources=sources if others else [],
        template_kwargs=plan.recipe.chat_template_kwargs.model_dump(exclude_none=True),
        plain_text=plain_text,
    )


def write_export(
    pin: ModelPin,
    plan: Plan,
    files: list[str],
    folder: Path,
    *,
    merge: bool,
    destination: Path,
    dtype: str | None,
    llama_cpp: LlamaCpp | None,
) -> Json:
    """Makes `folder`, which is to become `destination`, from those files of a run's model, and checks it."""
    assert pin.weights is not None and pin.origin is not None
    source = pin.adapter or pin.weights
    with source.opened() as run_model:
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(run_model / name, folder / name)
    as_adapter = pin.adapter is not None and not merge
    changes = {"path_to_base": _path_to_base(pin, destination), "quantization": pin.quantization}
    changes = changes if as_adapter else dict.fromkeys(changes)
    origin = pin.origin.model_copy(update={**changes, "window": trained_window(plan)})
    if pin.adapter and merge:
        model = load_model(pin, choose_device(use_cpu=True))
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            (folder / name).unlink()
        save_whole(model, GenerationConfig.from_pretrained(folder), pin, folder)
        del model  # the check loads a second copy
    elif pin.adapter:
        with opened_adapter(pin.adapter, outline(pin)) as adapter:
            for name in (CONFIG_FILE, WEIGHTS_FILE):
                shutil.copyfile(adapter / name, folder / name)
        with pin.weights.opened():  # fetches a Hub base; a local one may have moved along with the run
            config = read_json(folder / CONFIG_FILE) | {"base_model_name_or_path": pin.weights.name}
        write_json(folder / CONFIG_FILE, config)
    if plan.details.codec:
        codec = relative_codec(planned_codec(plan), destination).model_dump(mode="json")
        write_json(folder / SPEECH_FILE, read_json(folder / SPEECH_FILE) | {"codec": codec})
    _write_origin(origin, folder)
    _write_card(pin, plan, origin, folder, adapter=as_adapter)
    difference = reload(folder, origin.fingerprint, _four_bits(pin, folder) if as_adapter else None).difference
    added, notes = write_gguf(folder, plan, origin, llama_cpp) if llama_cpp else ({}, [])
    if added:
        _write_card(pin, plan, origin, folder, adapter=False, **added)
    # What a speech model learnt does not show on a text.
    dtype = "float32" if as_adapter or plan.details.codec else dtype
    rounded = round_export(folder, dtype, plan, origin)
    return {
        "dtype": rounded.dtype,
        "largest_difference": difference if rounded.difference is None else rounded.difference,
        "rounding": rounded.share,
        **{key: str(destination / added[key]) if added.get(key) else None for key in ("gguf", "modelfile")},
        "notes": [rounded.note, *notes] if rounded.note else notes,
    }


def write_untrained(pin: ModelPin, renderer: Renderer, folder: Path) -> None:
    """Any model, whole, with the template and stop ids that training would give it."""
    model = load_model(pin, choose_device(use_cpu=True))
    tokenizer = _with_named_templates(renderer.tokenizer, pin)
    expected = fingerprint(model, tokenizer, renderer.stop_ids)
    tokenizer.save_pretrained(folder)
    save_whole(model, generation_config(model, tokenizer, renderer.stop_ids), pin, folder)
    del model
    reload(folder, expected)
