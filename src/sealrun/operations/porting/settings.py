"""Sends keys through the table, and applies the rules that join several of them."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from sealrun.errors import InputError
from sealrun.operations import recipe_file
from sealrun.operations.porting.ledger import IDLE, Ledger, as_names, plain
from sealrun.plans import foreign_keys
from sealrun.plans.faults import dotted_keys, show_value
from sealrun.plans.foreign_keys import LLAMA_FACTORY, TRL, Entry, entry_for, is_idle
from sealrun.plans.methods.table import spec_named
from sealrun.plans.recipe import Recipe
from sealrun.storage import Json

UNKNOWN = "Sealrun does not know this key, so check whether it matters"
_OF_THE_TRAINER = ("", "trl", "model_init_kwargs", "lr_scheduler_kwargs")
"""The sections whose keys mean what they do at the top of the file."""
_RULED = ("method", "dataset", "stages", "data.columns", "evaluation.dataset", "evaluation.split")
"""Those that other modules settle. A key of theirs that is left over had no effect."""
_TEXTS = ("model.name", "model.revision", "model.tokenizer", "data.system")
_FOR_GENERATING = "max_length max_new_tokens do_sample temperature top_p top_k num_beams repetition_penalty"
_TARGETS = "lora_target_modules"
_TRACKERS = {"use_tensorboard": "tensorboard", "use_wandb": "wandb", "wandb_project": "wandb"}


def _targets(value: Any) -> Any:
    if value is True or as_names(value) in (["all"], ["all-linear"]):
        return "all-linear"
    return value if isinstance(value, str) and re.search(r"[*|(\\]", value) else as_names(value)


def _spelled(**ours: Any) -> Callable[[Any], Any]:
    return lambda value: ours.get(str(value), value)


_VALUES: dict[str, Callable[[Any], Any]] = {
    "model.quantization": lambda value: "nf4" if value in (True, 4) else value,
    "lora.target_modules": _targets,
    "lora.modules_to_save": as_names,
    "data.overlong": _spelled(**{"raise": "error"}),
    "training.lr_scheduler_type": _spelled(cosine_with_min_lr="cosine", cosine_warmup_with_min_lr="cosine"),
    "training.max_grad_norm": lambda value: value or None,
    "training.bf16": _spelled(auto=True, full=True),
    "training.gradient_checkpointing": bool,
    "evaluation.final_model": lambda _: "best",
    "runtime.parallelism": lambda _: "fsdp",
}
"""Turns their value into ours, by our key."""


def choose_method(ledger: Ledger, by_rows: str | None, wanted: Any) -> str:
    """`by_rows` is what the data calls for, and `wanted` what the user does."""
    key = ledger.find("stage rl")
    signs = (name for name, keys in foreign_keys.METHOD_SIGNS.items() if ledger.given.get(ledger.find(keys)))
    by_beta = "dpo" if ledger.tool == TRL and ledger.find("beta") else None
    guess = (
        None
        if ledger.tool == LLAMA_FACTORY
        else next(signs, None) or (by_rows if by_rows == "kto" else by_beta or by_rows)
    )
    theirs = ledger.get(key, str) or guess or "sft"
    if not (ours := wanted or foreign_keys.METHODS.get(theirs)):
        raise InputError(
            f"{ledger.path} trains by {show_value(theirs)}, and init ports only {', '.join(foreign_keys.METHODS)}.\n"
            "If that is a wrong reading of the file, name the method, as in --set method=sft."
        )
    ledger.set("method", ours, [key], "" if key or wanted else "going by its keys and rows")
    if theirs in foreign_keys.LOSSES_AS_METHODS and ours == foreign_keys.METHODS[theirs]:
        ledger.set("training.loss_type", theirs, [key])
    return str(ours)


def add_defaults(ledger: Ledger, method: str) -> None:
    """Of the tool's defaults, those that no key of the file speaks to."""
    if ledger.tool == LLAMA_FACTORY:
        ledger.skip(_FOR_GENERATING.split(), "LLaMA-Factory reads it only to generate")
    spoken = {entry.ours for key in ledger.unsettled() if (entry := _entry(key))}
    defaults = foreign_keys.DEFAULTS[ledger.tool] | foreign_keys.METHOD_DEFAULTS.get(method, {})
    if ledger.tool == LLAMA_FACTORY:  # it has one rate for every stage
        defaults["learning_rate"] = foreign_keys.DEFAULTS[LLAMA_FACTORY]["learning_rate"]
    if ledger.tool == TRL and "max_length" in ledger.left_out:  # null turns its limit off
        spoken.add("training.max_length")
    lifted = {entry.ours for key, value in defaults.items() if value is None and (entry := _entry(key))}
    for key, value in defaults.items():
        if (entry := _entry(key)) and entry.ours not in spoken | lifted:
            ledger.defaults[key] = value


def translate(ledger: Ledger, changes: Json) -> None:
    """Gives every key that has no fate yet the table's. `changes` are the command line's."""
    _rewards(ledger)
    _trackers(ledger)
    _output(ledger)
    _losses(ledger)
    adapter = _adapter(ledger)
    given = [(key, _entry(key)) for key in ledger.unsettled()]
    defaults = [(key, _entry(key)) for key in ledger.defaults if key not in ledger.left_out]
    # Where several keys give one of ours, the first in the table's line wins.
    for key, entry in sorted(given, key=lambda pair: _rank(*pair)) + defaults:
        written = ledger.given.get(key, ledger.defaults.get(key))
        value = str(written) if entry and entry.ours in _TEXTS else plain(written)
        if entry is None:
            ledger.leave([key], "differs", UNKNOWN)
        elif is_idle(value, entry.idle):
            ledger.skip([key], IDLE)
        elif entry.ours in _RULED:
            ledger.skip([key], "beside the file's other keys, it has no effect")
        elif entry.fate != "mapped":
            ledger.leave([key], entry.fate, entry.why)
        elif entry.ours in ledger.settings:
            ledger.skip([key], f"{', '.join(ledger.settings[entry.ours].keys)} takes its place")
        elif not entry.ours.endswith(".every_steps"):
            value = not value if key == "disable_gradient_checkpointing" else value
            ledger.set(entry.ours, _VALUES.get(entry.ours, lambda same: same)(value), [key])
    if not adapter:
        ledger.withdraw("lora", "the file trains no adapter")
    if batch := changes.get("training.global_batch_size"):
        ledger.withdraw("training.global_batch_size", "the command line takes its place")
        ledger.set("training.global_batch_size", batch)
    _join(ledger)


def _entry(key: str) -> Entry | None:
    entry = entry_for(key, dotted_keys(Recipe))
    return None if entry and entry.fate == "mapped" and key.rpartition(".")[0] not in _OF_THE_TRAINER else entry


def _rank(key: str, entry: Entry | None) -> int:
    return entry.names.split().index(key.rpartition(".")[2]) if entry and entry.fate == "mapped" else 0


def _adapter(ledger: Ledger) -> bool:
    key = ledger.find("use_peft adapter finetuning_type")
    kind = plain(ledger.given.get(key, ledger.tool == LLAMA_FACTORY))
    if kind in (True, "lora", "qlora"):
        ledger.set("lora", {}, [key], "" if key else "LLaMA-Factory trains an adapter unless told otherwise")
    elif kind in (False, "full"):
        ledger.skip([key], "a recipe without lora trains all weights")
    else:
        ledger.leave([key], "differs", "the recipe trains all weights. The one kind of adapter is lora")
    return "lora" in ledger.settings


def _rewards(ledger: Ledger) -> None:
    """A function that is not the user's own gets a place in rewards.py, so that no other reward stands in for it."""
    key, of_weights = ledger.find("reward_funcs"), ledger.find("reward_weights")
    names, weights = ledger.names(key), list(map(plain, ledger.names(of_weights)))
    if weights and len(weights) != len(names):
        ledger.leave([of_weights], "differs", "there is not one weight for each of reward_funcs")
        weights, of_weights = [], ""
    rewards = []
    for name, weight in zip(names, weights or [1] * len(names), strict=True):
        module, _, function = name.rpartition(".")
        file = ledger.locate(f"{module.replace('.', '/') or 'rewards'}.py")
        if not file.is_file():
            ledger.steps.append(f"Define or import the reward function {function} in {file}.")
        rewards.append({"name": f"{recipe_file.relative(file, ledger.folder)}:{function}", "weight": weight})
    if rewards:
        ledger.set("rewards", rewards, [key, of_weights])


def _losses(ledger: Ledger) -> None:
    """TRL sums a list of losses. One of them, with or without "sft", is what a recipe can say."""
    key, of_weights = ledger.find("loss_type dpo_loss_type"), ledger.find("loss_weights dpo_loss_weights")
    if not isinstance(ledger.given.get(key), list):
        return
    names = ledger.names(key)
    weights = dict(zip(names, [*map(plain, ledger.names(of_weights)), *[1] * len(names)], strict=False))
    sft_weight = weights.pop("sft", None)
    if list(weights.values()) != [1]:
        why = "a recipe has one loss_type, at weight 1, and training.sft_weight beside it. It takes the default"
        ledger.leave([key, of_weights], "differs", why)
        return
    ledger.set("training.loss_type", next(iter(weights)), [key, of_weights])
    if sft_weight:
        ledger.set("training.sft_weight", sft_weight, [key, of_weights])


def _trackers(ledger: Ledger) -> None:
    keys = [key for key in _TRACKERS if ledger.given.get(key) and ledger.given.get("wandb_mode") != "disabled"]
    names = {*ledger.names("report_to"), *map(_TRACKERS.__getitem__, keys)} - {"none"}
    ours = sorted(names & {*_TRACKERS.values()})
    others = f"the trackers are tensorboard and wandb, not {' or '.join(sorted(names - {*ours}))}"
    ledger.skip(["report_to", "use_tensorboard", "use_wandb"] if not ours else [], IDLE)
    if ours:
        notes = [others] * bool(names - {*ours}) + ["WANDB_PROJECT names the project"] * ("wandb_project" in keys)
        ledger.set("runtime.report_to", ours, ["report_to", *keys], "; ".join(notes))
    elif names:
        ledger.leave(["report_to"], "absent", others)


def _output(ledger: Ledger) -> None:
    name = ledger.get("output_dir", str)
    if name and not (folder := ledger.locate(name)).exists():
        ledger.set("output_dir", recipe_file.relative(folder, ledger.folder), ["output_dir"])
    elif name:
        ledger.skip(["output_dir"], "that folder exists, so the run gets a new one")


def _join(ledger: Ledger) -> None:
    value, settings = ledger.value, ledger.settings
    if value("training.max_steps"):
        ledger.withdraw("training.num_train_epochs", f"in {ledger.tool}, max_steps takes its place")
        packed = [
            key
            for key in foreign_keys.PACKING.split()
            if ledger.left_out.get(key) == ("unneeded", foreign_keys.NO_PACKS)
        ]
        ledger.leave(packed, "differs", "a batch here counts rows, not packs, so max_steps shows fewer rows. Raise it")
    if (shape := spec_named(value("method")).conversations) and shape.has_verdicts:
        if ledger.given.get("disable_dropout") is not False:
            ledger.withdraw("lora.dropout", f"{ledger.tool} turns all dropout off for this method")
        if value("training.loss_type") == "simpo" and ledger.tool != LLAMA_FACTORY and "cpo_alpha" not in ledger.given:
            ledger.set("training.sft_weight", 1.0, note="TRL's cpo_alpha is 1 unless it is set")
    if value("training.global_batch_size"):
        for ours in ("per_device_train_batch_size", "gradient_accumulation_steps"):
            ledger.withdraw(f"training.{ours}", "training.global_batch_size gives the whole batch")
    elif batch := settings.get("training.per_device_train_batch_size"):
        ledger.set("training.per_device_train_batch_size", *batch[:2], "for each of --workers, as for each GPU there")
    if value("lora.target_modules") == "all-linear" and {"lm_head", "embed_tokens"} & {*ledger.names(_TARGETS)}:
        ledger.leave([_TARGETS], "differs", "all-linear leaves out lm_head and embed_tokens. List every layer instead")
    if value("training.lr_scheduler_type") == "constant":
        ledger.withdraw("training.warmup_steps", f"a constant rate has no warmup in {ledger.tool} either")
    if (warmup := settings.get("training.warmup_steps")) and warmup.keys == ("warmup_ratio",) and warmup.value == 1:
        ledger.withdraw("training.warmup_steps", "a share must be below 1; give a number of updates", "differs")
    if value("training.fp16") and ledger.given.get("bf16", "auto") == "auto":
        ledger.withdraw("training.bf16", "fp16 takes its place")
    if (floor := settings.get("training.min_lr_rate")) and floor.keys[0].endswith("min_lr"):
        rate = value("training.learning_rate")
        if all(isinstance(each, int | float) and 0 < each < math.inf for each in (rate, floor.value)):
            share = float(Fraction(str(floor.value)) / Fraction(str(rate)))
            ledger.set("training.min_lr_rate", share, floor.keys, "as a share of the peak")
    if "lora" in settings and "lora.alpha" not in settings and ledger.tool == LLAMA_FACTORY:
        ledger.set("lora.alpha", 2 * (ledger.get("lora_rank", float) or 8), note="twice the rank")
