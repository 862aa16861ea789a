"""TRL's trainers, made to take a plan's updates, which differ in size, in place of a data loader's batches."""

import copy
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext, redirect_stdout
from typing import Any

import torch
from datasets import Dataset
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from sealrun.compute.generation import Completion
from sealrun.models.export import padding_id
from sealrun.models.quantization.library import import_first
from sealrun.plans.plan import Plan
from sealrun.storage import Json
from sealrun.training.language import LanguageModel
from sealrun.training.schedule import rate_factor

with redirect_stdout(sys.stderr):  # both print while they are imported, and standard output belongs to --json
    from transformers import PrinterCallback, Trainer
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
    from trl.trainer.utils import add_fused_lm_head

IGNORED = -100


class Planned(Trainer):  # type: ignore[misc]
    """To the Trainer's loop an update is one batch. It still clips, steps, schedules, saves and loads."""

    plan: Plan
    backward: Callable[[int], float]
    """Takes the step, calls `accumulate`, and returns the loss."""
    grad_norm: float

    def get_train_dataloader(self) -> DataLoader[Any]:
        steps: Any = [{"step": step} for step in range(1, self.plan.total_updates + 1)]
        return DataLoader(steps)

    def training_step(self, model: Any, inputs: Json, num_items_in_batch: Any = None) -> torch.Tensor:
        return torch.tensor(self.backward(int(inputs["step"])), device=self.args.device)

    def accumulate(self, batches: list[Json], targets: int | None = None) -> float:
        """TRL's own training step on each batch. Every worker must have as many. Returns the summed loss."""
        model, total = self.model_wrapped, 0.0
        for batch in batches:
            with nullcontext() if batch is batches[-1] else self.accelerator.no_sync(model):
                total += super().training_step(model, batch, targets).item()
        return total / int(self.args.world_size)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> LambdaLR:
        last = self.plan.total_updates
        self.lr_scheduler = LambdaLR(self.optimizer, lambda done: rate_factor(self.plan, min(done + 1, last)))
        return self.lr_scheduler

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float:
        self.grad_norm = float(super()._get_grad_norm(model, grad_norm))
        return self.grad_norm

    def _send_telemetry(self) -> None:
        """TRL reports each trainer that is built."""

    def create_model_card(self, *arguments: Any, **options: Any) -> None:
        """The run's model/ has ours."""


class PlannedSft(Planned, SFTTrainer):  # type: ignore[misc]
    def __init__(self, model: LanguageModel) -> None:
        config = _config(SFTConfig, model, pad_to_multiple_of=None, dataset_kwargs={"skip_prepare_dataset": True})
        unused = Dataset.from_list([{"input_ids": [0, 0], "labels": [IGNORED, 0]}])
        super().__init__(model.network.model, config, train_dataset=unused, processing_class=_tokenizer(model))
        self.plan = model.setting.plan
        self.remove_callback(PrinterCallback)


class PlannedGrpo(Planned, GRPOTrainer):  # type: ignore[misc]
    def __init__(self, model: LanguageModel) -> None:
        training = model.setting.plan.recipe.training
        config = _config(
            GRPOConfig,
            model,
            # With beta above 0 TRL would load a reference by the model's name, past the plan's pin.
            beta=0.0,
            pad_to_multiple_of=2,  # TRL's mean KL ignores the mask of a batch that is one token wide
            per_device_train_batch_size=training.num_generations,
            generation_kwargs={"eos_token_id": model.source.stop_ids or None},
            **training.model_dump(include={"num_generations", "max_completion_length", "temperature", "loss_type"}),
            **training.model_dump(include={"scale_rewards", "use_bias_correction_kl"}),
        )
        unused, tokenizer = Dataset.from_list([{"prompt": ""}]), _tokenizer(model)
        super().__init__(model.network.model, _scored, config, train_dataset=unused, processing_class=tokenizer)
        self.plan, self.eos_token_ids = model.setting.plan, model.source.stop_ids
        self.beta, self.ref_model = training.beta, model.frozen and model.frozen.model
        if self.ref_model is not None:
            add_fused_lm_head(self.ref_model, temperature=training.temperature)
        self.remove_callback(PrinterCallback)

    def complete(self, prompts: list[list[int]], seeds: list[int]) -> list[Completion]:
        torch.manual_seed(seeds[0] if seeds else 0)  # transformers draws for all rows from one generator
        self.model.eval()
        made = self._generate_single_turn(prompts, None, {}, self.num_generations)[0] if prompts else []
        self.model.train()
        return [Completion(ids, ids[-1] in self.eos_token_ids) for ids in made]

    def prepare(self, rollouts: Json, size: int) -> list[Json]:
        """TRL's advantages, masks and reference log-probabilities for this worker's rollouts, in batches of `size`."""
        count, self.args.per_device_train_batch_size = len(rollouts["prompt_ids"]), size
        self.rollout_func = lambda *_: rollouts | {"logprobs": None}
        self._metrics["train"].clear()
        whole = self._generate_and_score_completions([{"prompt": ""} for _ in range(count)])
        return [
            {key: value[start : start + size] if value.dim() else value for key, value in whole.items()}
            for start in range(0, count, size)
        ]

    def divergences(self) -> Iterable[float]:
        """The mean KL of a token in each batch since `prepare`, over all workers."""
        return list(self._metrics["train"]["kl"])

    def compute_loss(self, model: Any, inputs: Json, *arguments: Any, **options: Any) -> Any:
        return super().compute_loss(model, inputs, *arguments, **options) * inputs["weight"]

    def _prepare_inputs(self, inputs: Json) -> Any:
        return Trainer._prepare_inputs(self, inputs)  # TRL's would generate


def _scored(reward: list[float | None], **_: Any) -> list[float | None]:
    return reward


def _tokenizer(model: LanguageModel) -> Any:
    """A copy, since TRL edits it. It pads by position, so any token with an embedding will do."""
    tokenizer = copy.deepcopy(model.source.tokenizer)
    tokenizer.pad_token_id = padding_id(tokenizer, model.source.stop_ids, model.network.head.shape[0])
    return tokenizer


def _config(kind: Any, model: LanguageModel, **own: Any) -> Any:
    recipe, workers = model.setting.plan.recipe, model.setting.workers
    if workers.size > 1:  # accelerate joins the process group that is there, if it finds these
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.update(
            RANK=str(workers.rank), WORLD_SIZE=str(workers.size), LOCAL_RANK=str(workers.device.index or 0)
        )
    import_first()
    same = {"learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "bf16"}
    config = kind(
        output_dir=str(model.setting.plan.folder),
        max_steps=model.setting.plan.total_updates,
        seed=recipe.seed,
        use_cpu=workers.device.type == "cpu",
        optim="adamw_bnb_8bit" if recipe.training.optim == "adamw_8bit" else "adamw_torch_fused",
        max_grad_norm=recipe.training.max_grad_norm or 0.0,
        activation_checkpointing=recipe.training.gradient_checkpointing,
        activation_checkpointing_kwargs={"use_reentrant": False},
        router_aux_loss_coef=0.0,
        # Otherwise DDP regroups the gradients after a start's first update, and a resume would sum in another order.
        ddp_find_unused_parameters=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **recipe.training.model_dump(include=same),
        **own,
    )
    config._n_gpu = min(config.n_gpu, 1)  # one worker takes one device, however many it sees
    return config
