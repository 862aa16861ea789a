"""What becomes of each key of TRL, Axolotl and LLaMA-Factory. It serves `init --from`, and a recipe's hints.

A new key is one more word in a line, or one more line. A key that has the name of one in our `training` section needs
neither: it is taken as it is, in preference to a line that says it has no equivalent.
"""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

TRL, AXOLOTL, LLAMA_FACTORY = "TRL", "Axolotl", "LLaMA-Factory"
Fate = Literal["mapped", "unneeded", "absent", "differs"]
"""Neither of the last two has an equivalent. Without one that `differs`, the model learns something else."""


class Entry(NamedTuple):
    fate: Fate
    names: str
    """Theirs, with spaces between them. A * stands for any text."""
    ours: str = ""
    why: str = ""
    idle: tuple[Any, ...] = (False, 0)
    """The values that ask for nothing but what Sealrun does anyway."""


def _maps(names: str, ours: str, why: str = "", idle: tuple[Any, ...] = ()) -> Entry:
    return Entry("mapped", names, ours, why, idle)


def _unneeded(names: str, why: str) -> Entry:
    return Entry("unneeded", names, why=why)


def _absent(names: str, why: str) -> Entry:
    return Entry("absent", names, why=why)


def _differs(names: str, why: str, *idle: Any) -> Entry:
    return Entry("differs", names, why=why, idle=idle or (False, 0))


PACKING = "packing sample_packing neat_packing"
NO_PACKS = (
    "rows are never padded, so packing would save nothing. A batch here counts rows, not packs: "
    "raise it to keep as many tokens in an update"
)
_IN_UPDATES = "It counts updates."
_OFF = (False,)

ENTRIES = (
    # The model
    _maps("model_name_or_path base_model model_name model_id", "model.name"),
    _maps("model_revision revision_of_model", "model.revision", idle=("main",)),
    _maps("tokenizer_config tokenizer_name tokenizer_name_or_path", "model.tokenizer"),
    _maps("load_in_4bit quantization_bit", "model.quantization", "Its one value is nf4.", _OFF),
    _maps("stage rl", "method"),
    _maps("output_dir", "output_dir"),
    _maps("seed", "seed"),
    # LoRA
    _maps("use_peft adapter finetuning_type peft_config", "lora", "A recipe with that section trains an adapter."),
    _maps("lora_r lora_rank rank", "lora.r"),
    _maps("lora_alpha", "lora.alpha"),
    _maps("lora_dropout", "lora.dropout"),
    _maps("lora_target_linear lora_target_modules lora_target", "lora.target_modules", idle=_OFF),
    _maps("lora_modules_to_save additional_target", "lora.modules_to_save"),
    _maps("use_rslora peft_use_rslora", "lora.use_rslora", idle=_OFF),
    _maps("use_dora peft_use_dora", "lora.use_dora", idle=_OFF),
    # The rows
    _maps("dataset datasets dataset_name dataset_mixture dataset_mixer pretraining_dataset train_file", "dataset"),
    _maps("dataset_dir dataset_config dataset_train_split mix_strategy interleave_probs", "dataset"),
    _maps("max_samples max_train_samples", "stages", "A stage takes max_rows."),
    _maps("dataset_text_field prompt_column dataset_prompt_column", "data.columns"),
    _maps("default_system default_system_message system_prompt", "data.system"),
    _maps("excess_length_strategy", "data.overlong"),
    _maps("chat_template_kwargs", "chat_template_kwargs"),
    _maps("enable_thinking", "chat_template_kwargs.enable_thinking", idle=(True,)),
    # The updates
    _maps("num_train_epochs num_epochs epochs", "training.num_train_epochs"),
    _maps("max_steps", "training.max_steps", idle=(-1, 0)),
    _maps("per_device_train_batch_size micro_batch_size", "training.per_device_train_batch_size"),
    _maps("gradient_accumulation_steps", "training.gradient_accumulation_steps"),
    _maps("batch_size train_batch_size", "training.global_batch_size"),
    _maps("max_length max_seq_length sequence_len cutoff_len block_size", "training.max_length"),
    _maps("learning_rate lr", "training.learning_rate"),
    _maps("lr_scheduler_type lr_scheduler", "training.lr_scheduler_type"),
    _maps("warmup_steps warmup_ratio", "training.warmup_steps", "A value below 1 is a share of the updates.", (0,)),
    _maps("cosine_min_lr_ratio min_lr_rate min_lr", "training.min_lr_rate", "It is a share of the peak rate."),
    _maps("optim optimizer", "training.optim"),
    _maps("max_grad_norm", "training.max_grad_norm"),
    _maps("bf16 bfloat16 pure_bf16", "training.bf16", idle=_OFF),
    _maps("fp16 float16", "training.fp16", idle=_OFF),
    _maps("use_cpu no_cuda", "training.use_cpu", idle=_OFF),
    _maps("gradient_checkpointing activation_checkpointing", "training.gradient_checkpointing"),
    _maps("disable_gradient_checkpointing", "training.gradient_checkpointing", "It says the opposite."),
    _maps("moe_aux_loss_coef", "training.router_aux_loss_coef"),
    # GRPO
    _maps("reward_funcs reward_weights", "rewards", "Each is file.py:function, or a name with a weight."),
    # GRPO and preferences
    _maps("top_k", "training.top_k", idle=(0, -1)),
    _maps("environment_factory", "environment", "It is a class, as file.py:Class."),
    _maps("beta rl_beta pref_beta dpo_beta orpo_alpha", "training.beta"),
    _maps("loss_type pref_loss dpo_loss_type", "training.loss_type", idle=("nll", "chunked_nll")),
    _maps("label_smoothing dpo_label_smoothing", "training.label_smoothing", idle=(0,)),
    _maps("pref_ftx rpo_alpha cpo_alpha", "training.sft_weight", idle=(0,)),
    _maps("desirable_weight kto_chosen_weight kto_desirable_weight", "training.desirable_weight"),
    _maps("undesirable_weight kto_rejected_weight kto_undesirable_weight", "training.undesirable_weight"),
    # Evaluating, saving and logging
    _maps("val_set_size val_size test_split_size", "evaluation.split", "It is a share of the rows."),
    _maps("eval_dataset test_datasets dataset_test_split validation_file", "evaluation.dataset"),
    _maps("eval_steps evals_per_epoch eval_strategy evaluation_strategy", "evaluation.every_steps", _IN_UPDATES),
    _maps("max_eval_samples", "evaluation.max_rows"),
    _maps("load_best_model_at_end", "evaluation.final_model", 'Set it to "best".', _OFF),
    _maps("early_stopping_patience early_stopping_steps", "evaluation.patience", idle=(0,)),
    _maps("save_steps saves_per_epoch save_strategy", "checkpoint.every_steps", _IN_UPDATES),
    _maps("save_total_limit", "checkpoint.keep", idle=(0,)),
    _maps("logging_steps", "training.logging_steps"),
    _maps("report_to use_tensorboard use_wandb", "runtime.report_to"),
    _maps("torch_compile", "runtime.compile", idle=_OFF),
    _maps("fsdp fsdp_config", "runtime.parallelism", 'Set it to "fsdp".', _OFF),
    # Not needed
    _unneeded(PACKING, NO_PACKS),
    _unneeded(
        "packing_strategy eval_packing eval_sample_packing sample_pack* multipack_* padding_free batch_flattening "
        "pad_to_* group_by_length length_column_name pad_token padding_side ignore_pad_token_for_loss",
        "rows are never padded",
    ),
    _unneeded(
        "per_device_eval_batch_size eval_batch_size eval_accumulation_steps auto_find_batch_size batch_eval_metrics "
        "eval_do_concat_batches eval_use_gather_object",
        "work is cut into passes by their tokens, which runtime.max_tokens_per_pass bounds",
    ),
    _unneeded(
        "attn_implementation flash_att* sdp_attention xformers_attention flex_att* eager_attention liger_* "
        "use_liger* enable_liger_kernel liger cut_cross_entropy chunked_cross_entropy* lora_*_kernel use_unsloth* "
        "unsloth_* torch_compile_* tf32 use_cache use_kv_cache *_checkpointing_kwargs use_reentrant_gc "
        "torch_empty_cache_steps gc_steps",
        "Sealrun picks its own kernels",
    ),
    _unneeded(
        "dtype torch_dtype infer_dtype *_full_eval upcast_* embeddings_skip_upcast bnb_4bit_compute_dtype "
        "bnb_4bit_quant_storage bnb_4bit_use_double_quant use_bnb_nested_quant double_quantization",
        "training.bf16, training.fp16 and model.quantization decide how weights are held",
    ),
    _unneeded(
        "model_type tokenizer_type base_model_config is_*_derived_model tokenizer_use_fast use_fast_tokenizer "
        "lora_task_type lora_fan_in_fan_out low_cpu_mem_usage device_map",
        "the model's own files say how to load it",
    ),
    _unneeded(
        "dataloader_* dataset_num_proc dataset_processes preprocessing_* dataset_prepared_path overwrite_cache "
        "dataset_keep_in_memory streaming dataset_streaming buffer_size streaming_* remove_unused_columns label_names",
        "rows are checked once, and then read from a cache",
    ),
    _unneeded(
        "auto_resume_from_checkpoints overwrite_output_dir ignore_data_skip save_only_model "
        "save_safetensors save_on_each_node save_first_step restore_callback_states_from_checkpoint "
        "enable_jit_checkpoint full_determinism",
        "the same command resumes a run exactly, from its last checkpoint",
    ),
    _unneeded(
        "ddp ddp_* local_rank num_processes accelerator_config average_tokens_across_devices fsdp_* "
        "ignore_bias_buffers",
        "`sealrun train --workers N` starts the workers and sets them up",
    ),
    _unneeded("use_vllm vllm vllm_* ds3_gather_for_generation use_transformers_*", "Sealrun samples by itself"),
    _unneeded("precompute_ref_*", "no second model is held, and the reference is computed once if all weights train"),
    _unneeded("disable_dropout", "a preference loss never has the model's own dropout"),
    _unneeded("do_train do_eval strict", "the recipe's sections say what is done"),
    _unneeded(
        "plot_loss logging_* log_* disable_tqdm include_*tokens* skip_memory_metrics prediction_loss_only "
        "num_completions_to_print eval_table_size debug include_for_metrics",
        "every run writes metrics.jsonl, and `sealrun report` draws it",
    ),
    _unneeded("freeze_vision_tower freeze_multi_modal_projector image_* video_*", "only text is trained"),
    _unneeded("cache_dir hf_hub_token hub_token hf_use_auth_token", "HF_HOME and HF_TOKEN are read"),
    # No equivalent, and the model learns the same
    _absent("trust_remote_code", "a model's own code is never run, so its family must be one that transformers has"),
    _absent("deepspeed", "there is no DeepSpeed. To shard the weights, set runtime.parallelism to fsdp"),
    _absent("push_to_hub hub_* push_dataset_to_hub export_*", "training publishes nothing. Use `sealrun export`"),
    _absent("wandb_* run_name project", "a tracker's own settings come from its variables, such as WANDB_PROJECT"),
    _absent("*mlflow* *comet* *swanlab* trackio_*", "the trackers are tensorboard and wandb"),
    _absent(
        "do_predict predict_with_generate compute_accuracy *causal_lm_* eval_max_new_tokens eval_on_each_dataset",
        "to score generated answers, set evaluation.scorer or use `sealrun eval`",
    ),
    _absent("eval_on_start eval_delay", "evaluations follow evaluation.every_steps"),
    _absent("loss_watchdog_*", "a run stops by itself only when its loss is not finite"),
    _absent(
        "activation_offloading gpu_memory_limit max_memory lora_on_cpu *_parallel_size parallelism_config",
        "`sealrun inspect` says what a worker needs, and how to take less",
    ),
    _absent("data_seed", "seed also fixes the order of rows"),
    # No equivalent, and the model learns something else
    _differs(
        "chat_template template chat_template_path chat_template_jinja tool_format",
        "the model's own chat template is used. For another, point model.tokenizer at a tokenizer that has it",
        "tokenizer_default",
        "tokenizer_default_fallback_*",
    ),
    _differs("train_on_inputs train_on_prompt", "only the assistant's turns are trained, never the prompt"),
    _differs("assistant_only_loss completion_only_loss", "only the assistant's turns are trained, never the prompt", 1),
    _differs("roles_to_train", "only the assistant's turns are trained", ["assistant"], ["gpt"]),
    _differs("train_on_eos train_on_eot", "the token that ends each trained turn is trained", "turn"),
    _differs("mask_history", "every assistant turn is trained, but for those that have `weight: 0`"),
    _differs(
        "special_tokens.* tokens added_tokens_overrides eos_token eot_tokens add_tokens *_special_tokens resize_vocab "
        "resize_token_embeddings_to_32x",
        "the tokenizer is used as it is. Save a changed one with the model first",
    ),
    _differs("neftune_noise_alpha", "no noise is added to the embeddings"),
    _differs("label_smoothing_factor use_dft_loss", "the loss is plain cross-entropy"),
    _differs("load_in_8bit gptq qat", "frozen weights are held unquantised, or in 4 bits with model.quantization: nf4"),
    _differs("bnb_4bit_quant_type quantization_type", "the one 4-bit format is nf4", "nf4"),
    _differs("quantization_method", "the one 4-bit format is nf4", "bnb", "bitsandbytes"),
    _differs(
        "adapter_name_or_path lora_model_dir",
        "the recipe starts from the base model. Give the adapter as --model to merge it in, and train a new one on top",
    ),
    _differs(
        "resume_from_checkpoint",
        "the same command resumes a run of Sealrun's, and no other. To start from a checkpoint, name it as the model",
        True,
        False,
    ),
    _differs("loraplus_* relora* pissa_* loftq_*", "the adapter is a plain LoRA, with one rate"),
    _differs("peft_init_lora_weights", "the adapter starts as a plain LoRA does", True),
    _differs("lora_bias", "an adapter trains no biases", "none"),
    _differs("peft_layer* lora_target_parameters", "lora.target_modules alone chooses what is adapted"),
    _differs(
        "unfrozen_parameters freeze_trainable_* freeze_extra_modules use_llama_pro lisa_* lr_groups embedding_lr*",
        "all weights train at one rate. training.parameter_groups gives some another, which may be 0",
    ),
    _differs("*galore* *apollo* *badam* use_adam_mini use_muon optim_*", "the optimizer is AdamW"),
    _differs(
        "lr_scheduler_kwargs.* cosine_constant_lr_ratio lr_quadratic_warmup lr_div_factor",
        "the rate warms up in a straight line, and then follows training.lr_scheduler_type",
    ),
    _differs("rope_scaling shift_attn overrides_of_model_* model_config", "the model's config.json is used as it is"),
    _differs("train_from_scratch random_init_weights", "the model's weights are loaded. model.config gives fresh ones"),
    _differs("shuffle_merged_datasets shuffle_dataset", "rows are always shuffled. For an order, use stages", True),
    _differs("disable_shuffling curriculum_sampling", "rows are always shuffled. For an order, use stages"),
    _differs("train_sampling_strategy", "rows are always shuffled", "random", "group_by_length"),
    _differs("dataloader_drop_last", "an epoch's last rows are trained too"),
    _differs("dataset_exact_deduplication", "repeats are kept. data.duplicates: drop keeps one row for each prompt"),
    _differs("truncation_mode", "a long row is cut at its end", "keep_start"),
    _differs("max_prompt_length max_prompt_len", "prompts are never cut; training.max_length bounds a whole row"),
    _differs("tokenized_path dataset_kwargs", "rows are always tokenised from their text"),
    _differs("metric_for_best_model", "the best model is chosen by the held-out loss or scorer", "loss", "eval_loss"),
    _differs("greater_is_better", "the best model is chosen by the held-out loss or scorer"),
    _differs("plugins", "no plugin is run", ["*.LigerPlugin", "*.CutCrossEntropyPlugin"]),
    _differs("reward_model_name_or_path", "a reward is a function, which may call a model"),
    _differs("num_iterations", "each batch of completions serves one update", 1),
    _differs("steps_per_generation generation_batch_size", "each update samples its own completions"),
    _unneeded("epsilon epsilon_high delta", "completions serve one update, so no ratio is ever clipped"),
    _differs("repetition_penalty", "sampling has a temperature, top_p, top_k and min_p, and no penalty", 1),
    _differs("generation_kwargs", "sampling has only a temperature, top_p, top_k and min_p"),
    _differs("importance_sampling_level", "ratios are taken for each token", "token"),
    _differs("top_entropy_quantile", "every token of a completion counts", 1),
    _differs("entropy_* use_adaptive_entropy", "the loss has no entropy term"),
    _differs("f_divergence_type", "the reward is the plain log-ratio to the reference", "reverse_kl"),
    _differs("ld_alpha use_weighting dpo_use_weighting dpo_norm_loss pref_bco_weight", "the loss has no such term"),
    _differs("loss_weights", "there is one loss_type, and training.sft_weight beside it", [1]),
    _differs("sync_ref_model ref_model*", "the reference is the model as the run began"),
)

SECTIONS = (
    "trl model_init_kwargs lr_scheduler_kwargs bnb_config_kwargs peft special_tokens dataset_mixture dataset_mixer"
)
"""Their keys that hold other keys, each of which has a fate of its own."""

METHODS = {"sft": "sft", "pt": "pretrain", "grpo": "grpo", "dpo": "dpo", "kto": "kto"}
"""Ours, by their `stage` or `rl`."""
LOSSES_AS_METHODS = ("ipo", "orpo", "simpo")
"""Axolotl's methods that are values of DPO's loss_type here."""
METHODS |= dict.fromkeys(LOSSES_AS_METHODS, "dpo")
METHOD_SIGNS = {
    "grpo": "reward_funcs reward_weights reward_model_name_or_path num_generations use_vllm scale_rewards",
    "kto": "desirable_weight undesirable_weight",
    "ppo": "num_ppo_epochs reward_model_path sft_model_path",
    "rm": "center_rewards_coefficient reward_model process_reward_model",
    "dpo": "label_smoothing precompute_ref_log_probs simpo_gamma cpo_alpha rpo_alpha f_divergence_type",
}
"""TRL's files do not name their trainer. The first method with one of its keys in the file is meant."""

DEFAULTS: dict[str, dict[str, Any]] = {
    TRL: {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 8,
        "learning_rate": 2e-5,
        "lr_scheduler_type": "linear",
        "max_length": 1024,
        "excess_length_strategy": "truncate",
        "bf16": True,
        "gradient_checkpointing": True,
        "lora_r": 16,
        "lora_alpha": 32,
        "lora_dropout": 0.05,
    },
    AXOLOTL: {
        "num_epochs": 1,
        "micro_batch_size": 1,
        "lr_scheduler": "cosine",
        "warmup_ratio": 0.03,
        "sequence_len": 512,
        "excess_length_strategy": "drop",
        "bf16": "auto",
    },
    LLAMA_FACTORY: {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 8,
        "learning_rate": 5e-5,
        "lr_scheduler_type": "linear",
        "cutoff_len": 2048,
        "excess_length_strategy": "truncate",
        "gradient_checkpointing": True,
        "lora_rank": 8,
        "lora_target": "all",
    },
}
"""What each tool does where its file is silent."""
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "grpo": {
        "learning_rate": 1e-6,
        "num_generations": 8,
        "max_completion_length": 512,
        "max_length": None,
        "excess_length_strategy": None,
    },
    "dpo": {"learning_rate": 1e-6, "beta": 0.1},
    "kto": {"learning_rate": 1e-6, "beta": 0.1},
    "pretrain": {"excess_length_strategy": None},
}
"""Those of TRL's trainers, which Axolotl uses too. None takes one of the tool's away."""

_TOOL_SIGNS = {
    AXOLOTL: "base_model micro_batch_size sequence_len sample_packing val_set_size lora_target_linear adapter",
    LLAMA_FACTORY: "stage finetuning_type cutoff_len template lora_rank lora_target dataset_dir dataset val_size",
}
_BY_NAME = {name: entry for entry in ENTRIES for name in entry.names.split()}
_PATTERNS = [name for name in _BY_NAME if "*" in name]


def entry_for(key: str, our_keys: Collection[str] = ()) -> Entry | None:
    """`key` may be dotted, as in trl.beta. Its last part decides, unless only a pattern knows it."""
    name = key.rpartition(".")[2]
    entry = _BY_NAME.get(name)
    if f"training.{name}" in our_keys and not (entry and entry.fate == "mapped"):
        return _maps(name, f"training.{name}")
    return entry or next((_BY_NAME[p] for p in _PATTERNS if fnmatchcase(key, p) or fnmatchcase(name, p)), None)


def is_idle(value: Any, idle: tuple[Any, ...]) -> bool:
    """A text in `idle` is a pattern, and a list there stands for any list of its items."""

    def fits(value: Any, wanted: Any) -> bool:
        if isinstance(wanted, list):
            return isinstance(value, list) and all(is_idle(item, tuple(wanted)) for item in value)
        return fnmatchcase(str(value), wanted) if isinstance(wanted, str) else bool(value == wanted)

    return any(fits(value, wanted) for wanted in idle)


def tool_of(keys: Collection[str]) -> str:
    return next((tool for tool, signs in _TOOL_SIGNS.items() if any(sign in keys for sign in signs.split())), TRL)
