"""The one recipe schema."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator
from pydantic_core import PydanticKnownError

from sealrun.data.settings import DataSettings, MixedSource, Sources, mixed_sources
from sealrun.plans.cluster import CheckpointSettings, SlurmSettings
from sealrun.plans.decentralized import DecentralizedSettings
from sealrun.plans.methods.table import METHODS, methods_where, spec_named, spec_of
from sealrun.plans.speech import SpeechSettings
from sealrun.settings import CodeName, Count, Fraction, LocalPath, ModelName, Name, NonNegative, Positive, Section, Text

_OPTIMIZERS = {
    **dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"], "adamw"),
    **dict.fromkeys(["adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"], "adamw_8bit"),
}
"""TRL's names for ours."""


class ModelSettings(Section):
    name: ModelName | None = None
    revision: Text | None = None
    allow_download: bool = False
    config: dict[str, JsonValue] | None = None
    tokenizer: ModelName | None = None
    quantization: Literal["nf4"] | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.name is None) == (self.config is None):
            raise ValueError("give either name (existing weights) or config (fresh weights).")
        if self.config is not None and ("model_type" not in self.config or self.tokenizer is None):
            raise ValueError("fresh weights need config.model_type (such as llama) and a tokenizer. Add them.")
        return self


class ParameterGroup(Section):
    learning_rate: NonNegative
    match: list[Text] | None = None


class TrainingSettings(Section):
    max_steps: Count | None = None
    num_train_epochs: Positive | None = None
    max_tokens: Count | None = None
    global_batch_size: Count | None = None
    per_device_train_batch_size: Count = 1
    gradient_accumulation_steps: Count = 1
    max_length: Annotated[int, Field(ge=2)] | None = None
    learning_rate: Positive = 2e-5
    parameter_groups: dict[Name, ParameterGroup] = {}
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] | None = None
    warmup_steps: NonNegative = 0
    min_lr_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    optim: Literal["adamw", "adamw_8bit"] = "adamw"
    weight_decay: NonNegative = 0.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: Positive | None = 1.0
    logging_steps: Count = 1
    gradient_checkpointing: bool = False
    router_aux_loss_coef: NonNegative = 0.0
    bf16: bool = False
    fp16: bool = False
    use_cpu: bool = False
    num_generations: Annotated[int, Field(ge=2)] = 2
    max_completion_length: Count = 128
    temperature: Positive = 1.0
    beta: NonNegative = 0.0
    loss_type: Text = "dapo"
    mask_truncated_completions: bool = False
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    min_p: Fraction = 0.0
    use_bias_correction_kl: bool = True
    scale_rewards: Literal["group", "batch", "none"] = "group"
    max_resamples: Annotated[int, Field(ge=0, le=100)] = 0
    max_tool_calling_iterations: Count = 8
    tool_timeout_seconds: Positive = 30
    max_tool_result_characters: Count = 10_000
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    sft_weight: NonNegative = 0.0
    simpo_gamma: NonNegative = 0.5
    desirable_weight: Positive = 1.0
    undesirable_weight: Positive = 1.0

    @field_validator("optim", mode="before")
    @classmethod
    def _under_our_name(cls, value: Any) -> Any:
        return _OPTIMIZERS.get(value, value) if isinstance(value, str) else value

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_trl_reads_it(cls, value: Any) -> Any:
        return ("group" if value else "none") if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.bf16 and self.fp16:
            raise ValueError("bf16 and fp16 are both true. Keep bf16, unless the card has none.")
        if self.global_batch_size and self.per_device_train_batch_size * self.gradient_accumulation_steps > 1:
            raise ValueError(
                "global_batch_size and per_device_train_batch_size × gradient_accumulation_steps both give the "
                "batch. Keep one; runtime.max_tokens_per_pass bounds the memory."
            )
        if self.warmup_steps > 1 and self.warmup_steps % 1:
            raise ValueError(f"warmup_steps is {self.warmup_steps}. Give a whole number, or a share below 1.")
        if self.warmup_steps and self.lr_scheduler_type == "constant":
            raise ValueError('lr_scheduler_type "constant" has no warmup_steps. Use "constant_with_warmup".')
        return self


class LoraSettings(Section):
    r: Count = 8
    alpha: Positive = 16
    dropout: Fraction = 0.0
    target_modules: Text | Annotated[list[Text], Field(min_length=1)] = "all-linear"
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: Annotated[list[Text], Field(min_length=1)] | None = None


class Stage(Section):
    name: Name
    dataset: Sources
    tier: Text | None = None
    epochs: Positive | None = None
    max_steps: Count | None = None
    max_rows: Count | None = None


class Reward(Section):
    name: CodeName
    weight: float = 1.0


class EvaluationSettings(Section):
    dataset: Sources | None = None
    split: Annotated[float, Field(gt=0, lt=1)] | None = None
    max_rows: Count | None = None
    sample_rows: Count | None = None
    scorer: CodeName | None = None
    max_new_tokens: Count = 256
    every_steps: Count | None = None
    final_model: Literal["last", "best"] = "last"
    patience: Count | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.dataset is None) == (self.split is None):
            raise ValueError("give either dataset (a file) or split (a share of the training rows).")
        if self.patience and not self.every_steps:
            raise ValueError("patience counts evaluations, and there is only one, at the end. Add every_steps.")
        if self.sample_rows and not self.every_steps:
            raise ValueError("sample_rows is for the evaluations along the way, and there are none. Add every_steps.")
        if any(source.weight is not None for source in mixed_sources(self.dataset)):
            raise ValueError("the sources of dataset have weights, and each held-out row counts once. Remove them.")
        return self

    @property
    def steers_training(self) -> bool:
        """Whether the final weights depend on when the run is evaluated."""
        return bool(self.patience) or self.final_model == "best"


class TemplateSettings(Section):
    """Any setting that the model's chat template reads. Planning refuses one that it does not."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)
    enable_thinking: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, value: Any) -> Any:
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value


class RuntimeSettings(Section):
    engine: Literal["sealrun", "trl"] = "sealrun"
    compile: bool | Literal["auto"] = "auto"
    deterministic: bool = True
    max_tokens_per_pass: Count | None = None
    max_examples_per_pass: Count | None = None
    max_invocation_seconds: Positive | None = None
    max_wall_seconds: Positive | None = None
    max_stop_seconds: Positive | None = None
    max_silence_seconds: Positive = 60
    max_concurrent_tools: Count = 64
    shares: Annotated[int, Field(ge=1, le=2**16)] | None = None
    threads: Annotated[int, Field(ge=1, le=2**10)] | None = None
    parallelism: Literal["data", "fsdp"] = "data"
    gradient_dtype: Literal["float32", "bfloat16"] = "float32"
    libraries: dict[Text, Text] = {}
    require_go: bool = False
    report_to: list[Literal["tensorboard", "wandb"]] = []

    @field_validator("compile", mode="before")
    @classmethod
    def _one_of_three(cls, value: Any) -> Any:
        if value != "auto" and not isinstance(value, bool):  # each half of the union would name only its own values
            raise PydanticKnownError("literal_error", {"expected": "'auto', true or false"})
        return value


DEFAULT_REWARDS = [Reward(name="exact")]


class Recipe(Section):
    schema_version: Annotated[int, Field(ge=1, le=1)] = 1
    method: str = "sft"
    model: ModelSettings
    dataset: Sources | None = None
    stages: Annotated[list[Stage], Field(min_length=1)] | None = None
    output_dir: LocalPath
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    chat_template_kwargs: TemplateSettings = Field(default_factory=TemplateSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    lora: LoraSettings | None = None
    data: DataSettings = Field(default_factory=DataSettings)
    rewards: Annotated[list[Reward], Field(min_length=1)] | None = None
    tools: Annotated[list[CodeName], Field(min_length=1)] | None = None
    environment: CodeName | None = None
    evaluation: EvaluationSettings | None = None
    decentralized: DecentralizedSettings | None = None
    speech: SpeechSettings | None = None
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    runtime: RuntimeSettings = Field(default_factory=RuntimeSettings)
    slurm: SlurmSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_the_methods_defaults(cls, document: Any) -> Any:
        """They count as given, so a plan and its id state them, and the schema's own defaults stay as they are."""
        if not isinstance(document, dict) or str(document.get("method")) not in METHODS:
            return document
        if not isinstance(training := document.get("training", {}), dict):
            return document
        defaults = spec_named(document["method"]).defaults(training, lora=document.get("lora") is not None)
        return document | {"training": defaults | training}

    @field_validator("method", mode="before")
    @classmethod
    def _method_is_known(cls, value: Any) -> Any:
        if not isinstance(value, str) or value not in METHODS:
            *others, last = map(repr, METHODS)
            raise PydanticKnownError("literal_error", {"expected": f"{', '.join(others)} or {last}"})
        return value

    @field_validator("model", mode="before")
    @classmethod
    def _model_by_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("rewards", mode="before")
    @classmethod
    def _rewards_by_name(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return [{"name": item} if isinstance(item, str) else item for item in value]

    @model_validator(mode="after")
    def _has_one_ladder(self) -> Self:
        if (self.dataset is None) == (self.stages is None):
            raise ValueError("give either dataset (one stage) or stages (a ladder).")
        if self.stages is None:
            return self
        names = [stage.name for stage in self.stages]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'stages: the name "{repeated[0]}" is repeated. Give each stage its own.')
        for key in ("max_steps", "num_train_epochs", "max_tokens"):
            if getattr(self.training, key) is not None:
                raise ValueError(f"training.{key} has no meaning in a ladder. Give each stage epochs or max_steps.")
        if self.evaluation and self.evaluation.split and len(self.stages) > 1:
            raise ValueError("evaluation.split has no one dataset to split in a ladder. Give evaluation.dataset.")
        return self

    @model_validator(mode="after")
    def _shares_cover_the_nodes(self) -> Self:
        if (slurm := self.slurm) and slurm.is_range and (self.runtime.shares or slurm.workers) < slurm.workers:
            raise ValueError(
                f"runtime.shares is {self.runtime.shares}, and slurm.nodes may bring {slurm.workers} workers, each of "
                "which needs a share. Remove runtime.shares, or raise it."
            )
        return self

    @model_validator(mode="after")
    def _keys_suit_the_method(self) -> Self:
        changed = self.model_dump(
            exclude_defaults=True, exclude={"rewards"} if self.rewards == DEFAULT_REWARDS else None
        )
        inner = {f"{name}.{key}" for name, section in changed.items() if isinstance(section, dict) for key in section}
        for key in sorted((changed.keys() | inner) - spec_of(self).keys):
            if owners := methods_where(lambda spec: key in spec.keys):  # noqa: B023
                raise ValueError(f"{key} belongs to method {owners}, and method is {self.method}. Remove the key.")
        return self

    @model_validator(mode="after")
    def _keys_suit_the_loss(self) -> Self:
        losses, chosen = spec_of(self).losses, self.training.loss_type
        if losses and chosen not in losses:
            raise ValueError(f'training.loss_type is "{chosen}". With method {self.method}, use {" or ".join(losses)}.')
        for key in self.training.model_dump(exclude_defaults=True):
            if (users := [name for name, keys in losses.items() if key in keys]) and chosen not in users:
                raise ValueError(
                    f"training.{key} has no effect with loss_type {chosen}. Remove it, or set training.loss_type to "
                    f"{' or '.join(users)}."
                )
        return self

    @model_validator(mode="after")
    def _sources_suit_the_run(self) -> Self:
        for place, source in self.mixed_sources.items():
            if source.over(self.data).plain_text != self.data.plain_text:
                raise ValueError(
                    f"{place}.plain_text differs from data.plain_text, and a model has one template. Give it under "
                    "data, for all sources."
                )
            for key in (f"data.{name}" for name, value in source.own.items() if value):
                if key not in spec_of(self).keys and (owners := methods_where(lambda spec: key in spec.keys)):  # noqa: B023
                    own = key.replace("data", place, 1)
                    raise ValueError(f"{own} belongs to method {owners}, and method is {self.method}. Remove the key.")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.lora and self.model.config:
            raise ValueError("lora would leave the fresh weights of model.config random. Remove lora.")
        if self.model.quantization and not self.lora:
            raise ValueError("model.quantization holds frozen weights, and without lora none is frozen. Add lora: {}.")
        scored = self.evaluation and self.evaluation.scorer
        if self.runtime.parallelism == "fsdp" and (scored or self.decentralized or not spec_of(self).shardable):
            raise ValueError(
                f"runtime.parallelism fsdp serves method {methods_where(lambda spec: spec.shardable)}, with neither "
                "decentralized nor evaluation.scorer: to generate, the workers would gather every layer for every "
                'token. Use "data", or score the finished run with `sealrun eval`.'
            )
        return self

    @property
    def ladder(self) -> list[Stage]:
        """The stages. A single dataset is a ladder of one."""
        if self.stages is not None:
            return self.stages
        assert self.dataset is not None
        epochs, steps = self.training.num_train_epochs, self.training.max_steps
        return [Stage.model_construct(name="train", dataset=self.dataset, epochs=epochs, max_steps=steps)]

    def values(self, keys: Iterable[str]) -> dict[str, Any]:
        """`keys` are as "section.key"."""
        return {key: attrgetter(key)(self) for key in keys}

    def with_values(self, values: dict[str, Any]) -> Self:
        recipe = self
        for key, value in values.items():
            section, name = key.split(".")
            recipe = recipe.model_copy(update={section: getattr(recipe, section).model_copy(update={name: value})})
        return recipe

    @property
    def datasets(self) -> dict[str, Sources]:
        """By their dotted keys: each stage's, and then the held-out one if it is named."""
        found = {f"stages.{n}.dataset" if self.stages else "dataset": s.dataset for n, s in enumerate(self.ladder)}
        held_out = self.evaluation.dataset if self.evaluation else None
        return found if held_out is None else found | {"evaluation.dataset": held_out}

    @property
    def mixed_sources(self) -> dict[str, MixedSource]:
        """The sources of all its mixtures, by their dotted keys."""
        mixtures = ((key, mixed_sources(dataset)) for key, dataset in self.datasets.items())
        return {f"{key}.{number}": source for key, sources in mixtures for number, source in enumerate(sources)}

    @property
    def scheduler(self) -> str:
        return self.training.lr_scheduler_type or ("cosine" if self.stages else "linear")
