"""The peers' sides of the races. They import no Sealrun, and their libraries late, as Unsloth has to come first."""

import importlib
import inspect
import json
import timeit
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.side import Facts, Task, Turns, release_memory
from benchmarks.workloads import ALPHA, COMPLETION_TOKENS, GENERATIONS, RANK, STEPS, likeness

TRL, LIGER, UNSLOTH, GENERATE = "TRL", "TRL with Liger", "Unsloth", "generate"
_PACKAGES = {TRL: ["trl"], LIGER: ["liger_kernel", "trl"], UNSLOTH: ["unsloth", "trl"], GENERATE: []}
# The model that this process trained last. A large one takes longer to load than to time.
_held: dict[tuple[str, bool], tuple[Any, Any]] = {}


def versions(*_: object, peer: str) -> str:
    """Fails unless the peer can be imported."""
    packages = [*_PACKAGES[peer], "transformers", "torch"]
    for package in packages:
        importlib.import_module(package)
    return ", ".join(f"{package} {version(package)}" for package in packages)


def forget_model(*_: object) -> None:
    _held.clear()
    release_memory()


def updates(
    task: Task,
    turns: Turns,
    peer: str,
    micro_batch: int,
    padding_free: bool = False,
    checkpointing: bool = False,
    by_length: bool = False,
) -> None:
    """TRL's trainer, on our updates in our order. `by_length` sorts the rows within each, which saves padding."""
    versions(peer=peer)
    import datasets
    import peft.helpers
    import transformers
    import trl

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.wait()

        def on_log(self, _: Any, state: Any, control: Any, logs: Facts, **__: Any) -> None:
            if "loss" in logs:
                facts = {"length": logs.get("completions/mean_length"), "logp": logs.get("logps/chosen")}
                turns.report(loss=logs["loss"], settings=described, **facts)
                control.should_training_stop = state.global_step == task.turns

    given = json.loads(task.inputs.read_text())
    model, tokenizer = _adapted(task, given["model"], peer, checkpointing)
    settings = {
        "output_dir": str(Path(task.folder, "peer")),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": task.rows // micro_batch,
        "max_steps": STEPS,
        "learning_rate": given["learning_rate"],
        "optim": "adamw_torch_fused",  # TRL's default; Unsloth's keeps its moments in 8 bits
        "bf16": task.bf16,
        "use_cpu": task.device == "cpu",
        "gradient_checkpointing": checkpointing,
        "use_liger_kernel": peer == LIGER,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    common = {"model": model, "processing_class": tokenizer, "callbacks": [TakeTurns()]}
    if task.workload.endswith("-sft"):
        if peer != UNSLOTH and model._supports_sdpa:  # Unsloth chooses its kernels itself, and gpt-oss has only one
            model.set_attn_implementation(_unpadded_attention() if padding_free and task.bf16 else "sdpa")
        rows = [
            {"input_ids": ids, "labels": _labels(ids, set(trained))}
            for update in given["updates"]
            for ids, trained in (sorted(update, key=lambda row: -len(row[0])) if by_length else update)
        ]
        as_given = {"train_sampling_strategy": "sequential", "dataset_kwargs": {"skip_prepare_dataset": True}}
        config = trl.SFTConfig(**settings, **as_given, max_length=None, padding_free=padding_free)
        dataset = datasets.Dataset.from_list(rows)
        dataset._unsloth_truncated_to = max(len(row["input_ids"]) for row in rows)  # or Unsloth turns padding-free off
        trainer = trl.SFTTrainer(args=config, train_dataset=dataset, **common)
        padding_free = trainer.args.padding_free  # Unsloth may overrule it
    elif task.workload.endswith("-dpo"):

        class OnOurTokens(trl.DPOTrainer):
            """Its own would also train the line break behind each answer."""

            def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
                return dataset

        # Like ours, its reference is the adapter switched off, in each update. It has no padding-free DPO.
        pairs = datasets.Dataset.from_list([pair for update in given["updates"] for pair in update])
        config = trl.DPOConfig(**settings, train_sampling_strategy="sequential", max_length=None)
        trainer = OnOurTokens(args=config, train_dataset=pairs, **common)
        model.delete_adapter("ref")  # a copy that it makes of a given adapter, and that would only slow it
    else:
        rows = datasets.Dataset.from_list([row for update in given["updates"] for row in update])
        rollouts = {"num_generations": GENERATIONS, "max_completion_length": COMPLETION_TOKENS}
        config = trl.GRPOConfig(**settings, **rollouts, shuffle_dataset=False)
        trainer = trl.GRPOTrainer(reward_funcs=likeness, args=config, train_dataset=rows, **common)
    described = f"micro-batch {micro_batch}, {'padding-free' if padding_free else 'padded'}"
    described += ", checkpointing" if checkpointing else ""
    trainer.remove_callback(transformers.PrinterCallback)
    try:
        # PEFT would copy each adapter's input to fp32, only for autocast to copy it back.
        with peft.helpers.disable_input_dtype_casting(model, active=task.bf16):
            trainer.train()
    finally:
        model.zero_grad()


def decoding(task: Task, turns: Turns) -> None:
    given = json.loads(task.inputs.read_text())
    (model, tokenizer), stop = _plain(task, given["model"]), given["stop_ids"]
    batch = tokenizer.pad({"input_ids": given["prompts"]}, padding_side="left", return_tensors="pt").to(task.device)
    model.generation_config.eos_token_id = stop or None
    drawing = {"temperature": task.temperature, "top_k": 0} if task.temperature else {}
    for _ in turns:
        made = model.generate(**batch, max_new_tokens=COMPLETION_TOKENS, do_sample=bool(drawing), **drawing)
        rows = made[:, batch["input_ids"].shape[1] :].tolist()
        turns.report(ids=[ids[: next((n + 1 for n, t in enumerate(ids) if t in stop), None)] for ids in rows])


def matrix_rate(task: Task, turns: Turns) -> None:
    """The best that this device does on large square products."""
    import torch

    size, kind = (8192, torch.bfloat16) if task.bf16 else (2048, torch.float32)
    square = torch.randn(size, size, device=task.device, dtype=kind)
    result = torch.empty_like(square)

    def multiply() -> None:
        torch.mm(square, square, out=result)[0, 0].item()  # which waits for the device

    def by_onednn() -> None:
        torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], "")

    ways = [multiply, by_onednn] if square.is_cpu and torch.backends.mkldnn.is_available() else [multiply]
    for _ in turns:
        rate = 2 * size**3 / min(min(timeit.repeat(way, number=1, repeat=12)) for way in ways)
        turns.report(rate=rate, device=torch.cuda.get_device_name() if task.bf16 else "CPU")


def _labels(ids: list[int], trained: set[int]) -> list[int]:
    return [token if place in trained else -100 for place, token in enumerate(ids)]


def _plain(task: Task, folder: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    kind = torch.bfloat16 if task.bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=kind, device_map=task.device)
    return model, AutoTokenizer.from_pretrained(folder)


def _adapted(task: Task, folder: str, peer: str, checkpointing: bool) -> tuple[Any, Any]:
    """A model with fp32 adapters that add nothing yet, and its tokenizer."""
    import peft
    import torch

    if (folder, checkpointing) not in _held:
        forget_model()
        if peer == UNSLOTH:
            from unsloth import FastLanguageModel

            shared = {"max_seq_length": 4096, "use_gradient_checkpointing": checkpointing}
            precision = {"dtype": torch.bfloat16, "load_in_4bit": False}
            model, tokenizer = FastLanguageModel.from_pretrained(folder, **precision, **shared)
            model = FastLanguageModel.get_peft_model(model, r=RANK, lora_alpha=ALPHA, **shared)
        else:
            model, tokenizer = _plain(task, folder)
            experts = [name for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
            targets = {"target_modules": "all-linear", "target_parameters": experts or None}
            lora = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, **targets, task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, lora)
        _held[folder, checkpointing] = model, tokenizer
    model, tokenizer = _held[folder, checkpointing]
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.zeros_(weight)
    return model, tokenizer


def _unpadded_attention() -> str:
    """Without flash-attn, a padding-free batch would get one dense mask over all its rows, and lose by it."""
    from transformers import AttentionInterface

    for package, name in (("flash_attn_interface", "flash_attention_3"), ("flash_attn", "flash_attention_2")):
        if find_spec(package):
            return name
    AttentionInterface.register("unpadded", _attend_unpadded)
    return "unpadded"


def _attend_unpadded(_: Any, query: Any, key: Any, value: Any, *__: Any, scaling: float, **batch: Any) -> Any:
    """PyTorch's own copy of the flash kernel, at the bounds that TRL's collator gives."""
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))  # token, head, width
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    if not grouped:
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    bounds, longest = batch["cu_seq_lens_q"], batch["max_length_q"]
    causal = {"window_size": (-1, 0), "scale": scaling}
    return varlen_attn(query, key, value, bounds, bounds, longest, longest, **causal, **grouped)[None], None
