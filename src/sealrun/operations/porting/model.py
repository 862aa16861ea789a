"""Settles a ported recipe's model, and the defaults that depend on it."""

from pathlib import Path

from sealrun.errors import InputError
from sealrun.operations import recipe_file
from sealrun.operations.porting.ledger import Ledger
from sealrun.operations.saved_models import named_model, pin_saved
from sealrun.plans.recipe import ModelSettings
from sealrun.storage import Json, read_json

_PEFT_TARGETS = {
    **{family: ["c_attn"] for family in ("gpt2", "gpt_bigcode")},
    **{family: ["query_key_value"] for family in ("bloom", "gpt_neox", "falcon")},
    "phi": ["q_proj", "v_proj", "fc1", "fc2"],
    "nemotron_h": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "codegen": ["qkv_proj"],
    "mpt": ["Wqkv"],
}
"""What PEFT adapts when it is given no names, in the families where that is not q_proj and v_proj."""


def settle_model(ledger: Ledger, name: str | None, allow_download: bool) -> list[str]:
    """`name` is the command line's. Returns why the model cannot be read, if it cannot."""
    if name:
        for ours in ("model.name", "model.revision"):
            ledger.withdraw(ours, "--model takes its place")
        if ledger.value("model.tokenizer") in (ledger.given.get("base_model"), ledger.given.get("model_name_or_path")):
            ledger.withdraw("model.tokenizer", "--model takes its place")
        model = named_model(name, allow_download)
    elif written := ledger.value("model.name"):
        revision = ledger.value("model.revision")
        model = ModelSettings(name=_folder_or_hub(ledger, written), revision=revision, allow_download=allow_download)
    else:
        raise InputError(f"{ledger.path} names no model. Give one with --model NAME.")
    for key, value in recipe_file.model_section(model, ledger.folder).items():
        old = ledger.settings.get(f"model.{key}")
        ledger.set(f"model.{key}", value, old.keys if old else ())
    if written := ledger.value("model.tokenizer"):
        model = model.model_copy(update={"tokenizer": (tokenizer := _folder_or_hub(ledger, written))})
        value = recipe_file.relative(Path(tokenizer), ledger.folder) if Path(tokenizer).is_absolute() else tokenizer
        ledger.set("model.tokenizer", value, ledger.settings["model.tokenizer"].keys)
    try:
        config, absences = _read(ledger, model), []
    except InputError as error:
        config, absences = {}, [str(error)]
    if "lora" in ledger.settings and "lora.target_modules" not in ledger.settings:
        targets = _PEFT_TARGETS.get(config.get("model_type", ""), ["q_proj", "v_proj"])
        ledger.set("lora.target_modules", targets, note=f"PEFT's choice for {'this' if config else 'a usual'} family")
    context, length = config.get("max_position_embeddings"), ledger.settings.get("training.max_length")
    is_stretched = config.get("rope_scaling") or config.get("rope_parameters", {}).get("factor")
    if context and length and isinstance(length.value, int) and length.value > context and not is_stretched:
        ledger.set("training.max_length", context, length.keys, "lowered to the model's context")
    return absences


def _folder_or_hub(ledger: Ledger, name: str) -> str:
    folder = ledger.locate(name)
    return str(folder) if folder.is_dir() or name.startswith((".", "/", "~")) or name.count("/") > 1 else name


def _read(ledger: Ledger, model: ModelSettings) -> Json:
    pin = pin_saved(model)
    if not recipe_file.has_template(pin):
        ledger.set("data.plain_text", True, note="the model has no chat template")
    assert pin.weights is not None
    with pin.weights.opened(["config.json"]) as folder:
        return read_json(folder / "config.json")
