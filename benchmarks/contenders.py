"""Sealrun and its peers, each as a process that does one timed piece of work whenever it is given the turn."""

import resource
import sys
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import COMPLETION_TOKENS, GENERATIONS, GREEDY_ROWS, ROWS_PER_UPDATE, likeness
from sealrun.compute.generation import generate
from sealrun.compute.network import Network
from sealrun.compute.tree import Tree
from sealrun.models.loading import choose_device, load_model
from sealrun.operations import planning
from sealrun.plans.inputs import locate, planned_inputs, row_at
from sealrun.runs.interfaces import say_nothing
from sealrun.storage import Json
from sealrun.tokens.rendering import plan_renderer
from sealrun.tokens.sequences import Sequence
from sealrun.training.machine import deterministic, keep_freed_memory
from sealrun.training.stepper import Training
from sealrun.training.workers import Workers


class Contender:
    def __init__(self, line: Connection, recipe: Path) -> None:
        keep_freed_memory()  # both sides get the allocator setting that Sealrun makes for itself
        self.line, self.plan = line, planning.plan(recipe)
        self.bf16, self.device = self.plan.recipe.training.bf16, choose_device(self.plan.recipe.training.use_cpu)
        self.inputs = planned_inputs(self.plan)
        self.renderer = plan_renderer(self.plan, self.inputs)

    def wait(self) -> None:
        self.line.recv()
        self.began = time.perf_counter()

    def report(self, **facts: Any) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.line.send({"seconds": time.perf_counter() - self.began, "peak": peak, **facts})

    def rows(self, step: int) -> list[Any]:
        rows = self.inputs.stages[0]
        return [rows[row_at(place, len(rows), self.plan.recipe.seed, 0)] for place in locate(self.plan, step)[1]]

    def sequences(self, step: int) -> list[Sequence]:
        return [sequence for row in self.rows(step) for sequence in self.renderer.sequences(row)]

    def model(self) -> Any:
        return load_model(self.plan.model, self.device).to(torch.bfloat16 if self.bf16 else torch.float32)

    def prompts(self) -> list[list[int]]:
        return [self.renderer.prompt(self.inputs.stages[0][row]) for row in range(GREEDY_ROWS)]

    def our_updates(self) -> None:
        with deterministic():
            training = Training(self.plan, Workers(self.device), {}, say_nothing)
            network, is_sft = training.objective.module, self.plan.recipe.method == "sft"
            needed = [needed_operations(network, self.sequences(step)) if is_sft else 0 for step in range(1, 17)]
            for step, operations in enumerate(needed, 1):
                self.wait()
                [line] = training.advance(step).logs["metrics.jsonl"]
                if line.get("no_signal_share"):
                    raise RuntimeError("A group was skipped, which would flatter the time.")
                self.report(operations=operations, loss=line["loss"], length=line.get("completion_length"))

    def our_greedy(self) -> None:
        network, prompts = Network(load_model(self.plan.model, self.device), bf16=self.bf16), self.prompts()
        if self.bf16:
            for parameter in network.parameters():
                parameter.data = parameter.data.bfloat16()
        while True:
            self.wait()
            self.report(
                ids=[made.ids for made in generate(network, prompts, self.renderer.stop_ids, COMPLETION_TOKENS)]
            )

    def their_greedy(self) -> None:
        model, stop = self.model(), self.renderer.stop_ids
        batch = self.renderer.tokenizer.pad({"input_ids": self.prompts()}, padding_side="left", return_tensors="pt")
        settings = {"max_new_tokens": COMPLETION_TOKENS, "do_sample": False, "eos_token_id": stop}
        while True:
            self.wait()
            rows = model.generate(**batch.to(self.device), **settings)[:, batch["input_ids"].shape[1] :].tolist()
            self.report(ids=[ids[: next((n + 1 for n, t in enumerate(ids) if t in stop), None)] for ids in rows])

    def their_updates(self, micro_batch: int) -> None:
        def end(trainer: Any) -> None:
            line = trainer.state.log_history[-1]
            self.report(loss=line["loss"], length=line.get("completions/mean_length"))

        self._trainer(self.model(), micro_batch, ROWS_PER_UPDATE, self.wait, end).train()

    def their_micro_batches(self) -> None:
        """Times half an SFT update at rising micro-batch sizes, on the same rows, until it clearly gets slower."""
        self.wait()
        seconds: dict[int, float] = {}
        rows = ROWS_PER_UPDATE if self.device.type == "cuda" else ROWS_PER_UPDATE // 2
        for size, batch in [(2, 2), *((size, rows) for size in (1, 2, 4, 8, 16) if size <= rows)]:  # the first warms up
            times: list[float] = []

            def tick(*_: Any, times: list[float] = times) -> None:
                times.append(time.perf_counter())

            self._trainer(self.model(), size, batch, tick, tick, steps=1).train()
            if batch == rows:
                seconds[size] = times[1] - times[0]
                if seconds[size] > 1.1 * min(seconds.values()):
                    break
        self.report(by_size=seconds)

    def _trainer(
        self, model: Any, size: int, batch: int, begin: Callable[[], None], end: Callable[[Any], None], steps: int = 16
    ) -> Any:
        """TRL's trainer on our rows, in our order, with gradient checkpointing off."""
        import datasets
        import peft
        import transformers
        import trl

        class Turns(transformers.TrainerCallback):
            def on_step_begin(self, *_: Any, **__: Any) -> None:
                begin()

            def on_log(self, *_: Any, logs: Json, **__: Any) -> None:
                if "loss" in logs:
                    end(trainer)

        settings = {
            "output_dir": self.plan.folder.with_name("peer"),
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": batch // size,
            "max_steps": steps,
            "learning_rate": self.plan.recipe.training.learning_rate,
            "bf16": self.bf16,
            "use_cpu": self.device.type == "cpu",
            "gradient_checkpointing": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        common = {
            "peft_config": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            "processing_class": self.renderer.tokenizer,
            "callbacks": [Turns()],
        }
        if self.plan.recipe.method == "sft":
            as_given = {"train_sampling_strategy": "sequential", "dataset_kwargs": {"skip_prepare_dataset": True}}
            rows = datasets.Dataset.from_list([row for step in range(1, 17) for row in _labelled(self.sequences(step))])
            trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings, **as_given), train_dataset=rows, **common)
        else:
            listed = [{"prompt": row.prompt, **row.columns} for step in range(1, 17) for row in self.rows(step)]
            rollouts = {"num_generations": GENERATIONS, "max_completion_length": COMPLETION_TOKENS}
            config = trl.GRPOConfig(**settings, **rollouts, shuffle_dataset=False)
            rows = datasets.Dataset.from_list(listed)
            trainer = trl.GRPOTrainer(model, reward_funcs=likeness, args=config, train_dataset=rows, **common)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def matrix_rate(self) -> None:
        """The best that this machine does on large square products."""
        size, kind = (8192, torch.bfloat16) if self.bf16 else (2048, torch.float32)
        square = torch.randn(size, size, device=self.device, dtype=kind)
        result = torch.empty_like(square)

        def multiply() -> None:
            torch.mm(square, square, out=result)[0, 0].item()  # which waits for the device

        while True:
            self.wait()
            self.report(rate=2 * size**3 / min(timeit.repeat(multiply, number=1, repeat=12)))


def _labelled(sequences: list[Sequence]) -> Iterator[Json]:
    for ids, trained in sequences:
        yield {"input_ids": ids, "labels": [token if place in trained else -100 for place, token in enumerate(ids)]}


def needed_operations(network: Any, sequences: list[Sequence]) -> int:
    """Forward and backward, for one tree of the whole update. Nothing masked, repeated or recomputed counts."""
    tree, config, head = Tree([ids[:-1] for ids, _ in sequences]), network.causal_lm.config, network.head.layer
    layers = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear) and layer is not head]
    per_node = sum(layer.weight.numel() * (6 if layer.weight.requires_grad else 4) for layer in layers)
    per_pair = 12 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    targets = {
        int(path[place - 1]) for path, (_, trained) in zip(tree.paths, sequences, strict=True) for place in trained
    }
    return per_node * len(tree) + per_pair * (sum(tree.depths) + len(tree)) + 4 * head.weight.numel() * len(targets)


def compete(line: Connection, recipe: Path, role: str, *arguments: Any) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    getattr(Contender(line, recipe), role)(*arguments)
