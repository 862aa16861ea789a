"""The plan of somebody's own Trainer: as much of what defines its training as can be read from outside."""

import dataclasses
import hashlib
import json
import sys
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

from sealrun.plans.environment import current_environment
from sealrun.storage import Json, hash_value, timestamp

FORMAT = 1
_ONLY_EXECUTION = (
    *("_*", "output_dir", "resume_from_checkpoint", "save_*", "do_train", "do_eval", "do_predict", "hub_*"),
    *("push_to_hub*", "log_*", "logging_*", "num_completions_to_print", "report_to", "run_name", "project"),
    *("trackio_*", "disable_tqdm", "debug", "include_num_input_tokens_seen", "skip_memory_metrics"),
    *("per_device_*", "gradient_accumulation_steps", "eval_accumulation_steps", "dataset_num_proc", "use_cpu"),
    *("torch_compile*", "torch_empty_cache_steps", "gradient_checkpointing*", "activation_checkpointing*"),
    *("local_rank", "ddp_*", "vllm_server_*", "vllm_group_port", "dataloader_*workers", "dataloader_pin_memory"),
    *("dataloader_prefetch_factor", "dataloader_multiprocessing_context"),
)
"""The arguments that say where, how fast or how loudly to train, and not what."""
_SECRETS = ("token", "*_auth_token", "*api_key")
_ROWS_AT_ONCE = 1000


def script_plan(trainer: Any) -> Json:
    args, total = trainer.args, _total_updates(trainer)
    batch = {"global_batch_size": trainer.get_total_train_batch_size(args)}
    definition = {
        "trainer": type(trainer).__name__,
        "model": _model(trainer.model),
        "dataset": _dataset(trainer.train_dataset),
        "training": _changed_fields(args, args.to_dict(), _ONLY_EXECUTION) | batch,
        "total_updates": total,
    }
    return {
        "format": FORMAT,
        "plan_id": hash_value(definition),
        "definition": definition,
        "total_updates": total,
        "stages": [{"name": "train", "updates": total}],
        "environment": current_environment("trl"),
        "created": timestamp(),
    }


def _total_updates(trainer: Any) -> int:
    if trainer.args.max_steps > 0:
        return int(trainer.args.max_steps)
    with torch.random.fork_rng(devices=[]):  # making a loader can draw a seed
        return int(trainer.set_initial_training_values(trainer.args, trainer.get_train_dataloader())[-1])


def _model(model: Any) -> Json:
    """Not its weights: a fresh head or adapter is often drawn before the script sets a seed."""
    shapes = {name: list(value.shape) for name, value in model.named_parameters() if value.requires_grad}
    config, adapters = getattr(model, "config", None), getattr(model, "peft_config", {})
    unrelated = ("base_model_name_or_path", "peft_version", "runtime_config", "target_modules")  # the shapes name those
    return {
        "name": getattr(config, "name_or_path", None) or type(model).__name__,
        "commit": getattr(config, "_commit_hash", None),
        "trained_shapes_sha256": hash_value(shapes),
        "adapters": {name: _changed_fields(each, each.to_dict(), unrelated) for name, each in adapters.items()},
    }


def _dataset(rows: Any) -> Json:
    """Rows are read only from an Arrow table: reading any other dataset runs the script's code, and may draw."""
    described: Json = {"rows": len(rows) if hasattr(rows, "__len__") else None}
    if (datasets := sys.modules.get("datasets")) and isinstance(rows, datasets.Dataset):
        digest = hashlib.sha256()
        for table in rows.with_format("arrow").iter(_ROWS_AT_ONCE):
            # A fresh copy has the same bytes however the table was cut into files and slices.
            [batch] = table.take(np.arange(len(table))).combine_chunks().to_batches()
            digest.update(batch.serialize())
        described["sha256"] = digest.hexdigest()
    return described


def _changed_fields(settings: Any, values: Json, without: tuple[str, ...]) -> Json:
    """Defaults are left out, so that an argument which a later version adds changes no id."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    changed = _without({key: value for key, value in values.items() if value != defaults.get(key)}, without)
    text = json.dumps(changed, default=_plain)
    return dict(json.loads(text, parse_constant=str, object_hook=lambda inner: _without(inner, _SECRETS)))


def _without(values: Json, patterns: tuple[str, ...]) -> Json:
    return {key: value for key, value in values.items() if not any(fnmatchcase(key, each) for each in patterns)}


def _plain(value: Any) -> Any:
    """The same in every process, which neither a set's order nor an object's repr is."""
    if isinstance(value, torch.dtype):
        return str(value)
    return sorted(value) if isinstance(value, set) else type(value).__name__
