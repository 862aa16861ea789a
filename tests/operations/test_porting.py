import json
import random
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support.families import says
from support.in_process import command
from support.preferences import labelled, pairs
from support.recipes import sums, write_rows
from support.tiny import save_tiny_model, shared_tiny_model

from sealrun.errors import InputError
from sealrun.operations.planning import plan, read_recipe
from sealrun.operations.porting.command import port
from sealrun.plans import foreign_keys
from sealrun.plans.faults import dotted_keys
from sealrun.plans.recipe import Recipe

CHATS = [{"messages": [says("user", f"{n}+1"), says("assistant", str(n + 1))]} for n in range(40)]
TRL = {"model_name_or_path": "./model", "dataset_name": "train.jsonl"}
AXOLOTL = {"base_model": "./model", "datasets": [{"path": "train.jsonl", "type": "chat_template"}]}
FACTORY = {"model_name_or_path": "./model", "stage": "sft", "dataset": "chats"}
INFO = {
    "chats": {"file_name": "../train.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}},
    "faq": {"file_name": "faq.jsonl", "columns": {"prompt": "Q", "response": "A"}},
    "remote": {"hf_hub_url": "nobody/rows", "ms_hub_url": "other/rows", "subset": "en", "split": "train_sft"},
}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, long_model):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(long_model)
    write_rows(Path("train.jsonl"), CHATS)
    write_rows(Path("data/faq.jsonl"), [{"Q": f"Why {n}?", "A": "So."} for n in range(20)])
    Path("data/dataset_info.json").write_text(json.dumps(INFO))


def write(document, name="theirs.yaml"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    YAML(typ="safe", pure=True).dump(document, Path(name))
    return name


def ported(document, *arguments, status=0):
    """The command's result, with the recipe that it wrote."""
    Path("recipe.yaml").unlink(missing_ok=True)
    result = command("init", "--from", write(document), "--json", *arguments, status=status).json
    return result if status else result | {"read": read_recipe(Path("recipe.yaml"))}


def at(recipe, key):
    for part in key.split("."):
        recipe = recipe[int(part)] if part.isdecimal() else getattr(recipe, part)
    return recipe


def differing(result):
    return {line["key"] for line in result["no_equivalent"] if line["changes_training"]}


def reported(result):
    mapped = {key for line in result["mapped"] for key in line["keys"]}
    return [*mapped, *(line["key"] for line in result["not_needed"] + result["no_equivalent"])]


def test_a_ported_recipe_has_the_plan_of_one_written_by_hand_and_trains():
    theirs = AXOLOTL | {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True, "bf16": False}
    theirs |= {"micro_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "learning_rate": "2e-3"}
    result = ported(theirs | {"warmup_steps": 1, "val_set_size": 0.1, "sequence_len": 64, "output_dir": "./out"})
    training = {"global_batch_size": 4, "max_steps": 2, "learning_rate": 2e-3, "warmup_steps": 1, "max_length": 64}
    ours = {"model": "./model", "dataset": "train.jsonl", "output_dir": "b", "lora": {"r": 4, "alpha": 8}}
    ours |= {"training": training | {"lr_scheduler_type": "cosine"}, "data": {"overlong": "drop"}}
    ours |= {"evaluation": {"split": 0.1, "every_steps": 9}}
    assert result["plan_id"] == plan(Path(write(ours, "ours.yaml"))).plan_id
    assert (result["to_do"], differing(result)) == ([], set())
    assert command("train", "recipe.yaml", "--json").json["status"] == "completed"
    assert Path("out/model/adapter_config.json").is_file()


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (TRL | {"use_peft": True}, [3, 8, 2e-5, "linear", 0, 1024, "truncate", 16, 32, 0.05, ["q_proj", "v_proj"]]),
        (AXOLOTL | {"adapter": "lora"}, [1, 1, 2e-5, "cosine", 0.03, 512, "drop", 8, 16, 0, ["q_proj", "v_proj"]]),
        (FACTORY, [3, 8, 5e-5, "linear", 0, 2048, "truncate", 8, 16, 0, "all-linear"]),
    ],
    ids=["trl", "axolotl", "factory"],
)
def test_where_the_file_is_silent_its_tools_defaults_hold(theirs, expected):
    names = "num_train_epochs per_device_train_batch_size learning_rate lr_scheduler_type warmup_steps max_length"
    keys = [f"training.{name}" for name in names.split()]
    keys += ["data.overlong", "lora.r", "lora.alpha", "lora.dropout", "lora.target_modules"]
    result = ported(theirs)
    assert [at(result["read"], key) for key in keys] == expected
    assert {"training.max_length", "lora.target_modules"} <= {line["to"] for line in result["defaults"]}
    assert result["plan_id"] and result["read"].data.duplicates == "keep"


@pytest.mark.parametrize(
    ("base", "theirs", "key", "value"),
    [
        (TRL, {"max_steps": 500, "num_train_epochs": 1}, "training.num_train_epochs", None),
        (TRL, {"max_steps": -1}, "training.num_train_epochs", 3),
        (TRL, {"warmup_steps": 0, "warmup_ratio": 0.1}, "training.warmup_steps", 0.1),
        (TRL, {"warmup_ratio": 0.1, "warmup_steps": 5}, "training.warmup_steps", 5),
        (TRL, {"warmup_steps": 5, "lr_scheduler_type": "constant"}, "training.warmup_steps", 0),
        (
            TRL,
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 2e-6}},
            "training.min_lr_rate",
            0.1,
        ),
        (TRL, {"max_grad_norm": 0}, "training.max_grad_norm", None),
        (TRL, {"max_length": None}, "training.max_length", None),
        (TRL, {"max_seq_length": 9000}, "training.max_length", 4096),
        (TRL, {"fp16": True}, "training.bf16", False),
        (TRL, {"bf16": "no"}, "training.bf16", False),
        (TRL, {"optim": "paged_adamw_8bit"}, "training.optim", "adamw_8bit"),
        (TRL, {"lora_r": 4}, "lora", None),
        (TRL, {"use_peft": True, "load_in_4bit": True}, "model.quantization", "nf4"),
        (TRL, {"save_steps": 0.2}, "checkpoint.every_steps", 3),
        (TRL, {"logging_steps": 0.5}, "training.logging_steps", 8),
        (TRL, {"save_strategy": "epoch", "save_steps": 2}, "checkpoint.every_steps", 5),
        (TRL, {"save_strategy": "no", "save_steps": 2}, "checkpoint.every_steps", None),
        (TRL, {"eval_strategy": "steps", "load_best_model_at_end": True}, "evaluation.final_model", "best"),
        (TRL, {"report_to": ["wandb", "mlflow"]}, "runtime.report_to", ["wandb"]),
        (AXOLOTL, {"val_set_size": 8}, "evaluation.split", 0.2),
        (AXOLOTL, {"val_set_size": 0.2, "micro_batch_size": 2, "evals_per_epoch": 4}, "evaluation.every_steps", 4),
        (AXOLOTL, {"val_set_size": 0.2, "early_stopping_patience": 3}, "evaluation.patience", 3),
        (AXOLOTL, {"val_set_size": 0, "evals_per_epoch": 4}, "evaluation", None),
        (AXOLOTL, {"saves_per_epoch": 2}, "checkpoint.every_steps", 20),
        (AXOLOTL, {"num_epochs": 100}, "training.warmup_steps", 100),
        (AXOLOTL, {"warmup_steps": 0}, "training.warmup_steps", 0),
        (AXOLOTL, {"batch_size": 16, "micro_batch_size": 2}, "training.global_batch_size", 16),
        (AXOLOTL, {"gradient_checkpointing": "offload"}, "training.gradient_checkpointing", True),
        (AXOLOTL, {"excess_length_strategy": "raise"}, "data.overlong", "error"),
        (
            AXOLOTL,
            {"adapter": "lora", "lora_target_modules": ["q_proj"], "lora_target_linear": True},
            "lora.target_modules",
            "all-linear",
        ),
        (FACTORY, {"lora_rank": 32}, "lora.alpha", 64),
        (FACTORY, {"lora_target": "q_proj, o_proj"}, "lora.target_modules", ["q_proj", "o_proj"]),
        (FACTORY, {"finetuning_type": "full", "lora_rank": 4}, "lora", None),
        (FACTORY, {"max_length": 32, "temperature": 0.5}, "training.max_length", 2048),
        (FACTORY, {"disable_gradient_checkpointing": True}, "training.gradient_checkpointing", False),
        (FACTORY, {"max_samples": 1000}, "stages", None),
        (FACTORY, {"max_samples": 10, "num_train_epochs": 2.0}, "stages.0.max_rows", 10),
        (FACTORY, {"max_samples": 10, "num_train_epochs": 2.0}, "stages.0.epochs", 2),
    ],
)
def test_a_setting_keeps_its_meaning(base, theirs, key, value):
    result = ported(base | theirs)
    assert (at(result["read"], key), result["to_do"]) == (value, [])
    assert differing(result) <= {"assistant_only_loss"}


@pytest.mark.parametrize(
    ("base", "theirs"),
    [
        (AXOLOTL, {"train_on_inputs": True}),
        (AXOLOTL, {"chat_template": "chatml"}),
        (AXOLOTL, {"optimizer": "lion_8bit"}),
        (AXOLOTL, {"lr_scheduler": "one_cycle"}),
        (AXOLOTL, {"load_in_8bit": True}),
        (AXOLOTL, {"shuffle_merged_datasets": False}),
        (AXOLOTL, {"plugins": ["axolotl.integrations.spectrum.SpectrumPlugin"]}),
        (AXOLOTL, {"a_key_of_next_year": False}),
        (AXOLOTL | {"max_steps": 5}, {"sample_packing": True}),
        (FACTORY, {"neftune_noise_alpha": 5}),
        (FACTORY, {"quantization_bit": 8}),
        (FACTORY, {"finetuning_type": "freeze"}),
        (FACTORY, {"resume_from_checkpoint": "saves/checkpoint-500"}),
        (TRL, {"assistant_only_loss": False}),
        (TRL | {"assistant_only_loss": True}, {"loss_type": "dft"}),
    ],
)
def test_what_changes_the_training_and_has_no_equivalent_stands_out_and_stays_in_the_recipe(base, theirs):
    (key,) = theirs
    assert differing(ported(base | theirs)) == {key}
    assert re.search(rf"(?m)^#   {key}:", Path("recipe.yaml").read_text())
    assert f"\n! {key}" in command("init", "b.yaml", "--from", "theirs.yaml").stdout


def test_a_value_that_asks_for_nothing_raises_no_alarm():
    theirs = {"train_on_inputs": False, "chat_template": "tokenizer_default", "load_in_8bit": False, "tokens": None}
    theirs |= {"sample_packing": True, "special_tokens": {"pad_token": "<pad>"}, "plugins": ["a.liger.LigerPlugin"]}
    result = ported(AXOLOTL | theirs)
    assert result["no_equivalent"] == []
    assert "never padded" in next(line["why"] for line in result["not_needed"] if line["key"] == "sample_packing")


def test_what_trl_does_with_each_shape_of_row_is_kept_or_named():
    assert differing(ported(TRL)) == {"assistant_only_loss"}
    write_rows(Path("train.jsonl"), sums(20))
    result = ported(TRL)
    assert result["read"].data.plain_text and not differing(result)
    write_rows(Path("train.jsonl"), [{"body": f"Text {n}. " * 20} for n in range(20)])
    result = ported(TRL | {"dataset_text_field": "body", "max_length": 16})
    assert (result["read"].method, result["read"].data.columns, result["to_do"]) == ("pretrain", {"text": "body"}, [])


@pytest.mark.parametrize("base", [TRL, AXOLOTL, FACTORY], ids=["trl", "axolotl", "factory"])
def test_every_key_is_accounted_for_once_and_a_wrong_value_is_never_a_crash(base):
    """Seeded draws from the table's own names, with values of every kind."""
    names = [name.replace("*", "x") for entry in foreign_keys.ENTRIES for name in entry.names.split()]
    values = [True, False, None, 0, 1, 4, -1, 0.25, 1e999, "epoch", "a,b", "1e-4", ["a", 1], {"a": {"b": 1}}, [{}]]
    draw, written = random.Random(0), 0
    for number in range(40):
        theirs = {name: draw.choice(values) for name in draw.sample(names, 12)} | base
        try:
            result = port(Path(write(theirs)), Path(f"{number}.yaml"))
        except InputError:
            assert not Path(f"{number}.yaml").exists()
            continue
        written += 1
        keys = reported(json.loads(json.dumps(result, allow_nan=False)))
        assert len(keys) == len(set(keys))
        assert theirs.keys() <= {*keys, *(key.partition(".")[0] for key in keys)}
        read_recipe(Path(f"{number}.yaml"))
    assert written > 20


def test_the_table_names_each_key_once_and_only_keys_that_recipes_have():
    names = [name for entry in foreign_keys.ENTRIES for name in entry.names.split()]
    assert len(names) == len(set(names))
    ours = {entry.ours for entry in foreign_keys.ENTRIES if entry.fate == "mapped"}
    assert ours <= set(dotted_keys(Recipe))


def test_trls_defaults_are_those_of_the_installed_trl_and_its_sft_keys_are_all_known():
    trl = pytest.importorskip("trl")
    for config, defaults in [(trl.SFTConfig, {}), (trl.GRPOConfig, foreign_keys.METHOD_DEFAULTS["grpo"])]:
        real = vars(config(use_cpu=True)) | vars(trl.ModelConfig())
        real["gradient_checkpointing"] = real["activation_checkpointing"]
        expected = foreign_keys.DEFAULTS["TRL"] | defaults
        del expected["excess_length_strategy"]
        assert {key: real.get(key) for key in expected} == expected
    names = [field.name for config in (trl.SFTConfig, trl.ModelConfig) for field in fields(config)]
    unknown = [name for name in names if not foreign_keys.entry_for(name, dotted_keys(Recipe))]
    assert set(unknown) <= set(foreign_keys.SECTIONS.split())


def test_grpo_is_recognised_and_no_other_reward_stands_in_for_the_files():
    Path("mine.py").write_text("def short(completions, **_):\n    return [0.0] * len(completions)\n")
    result = ported(TRL | {"reward_funcs": ["mine.short"], "reward_weights": [0.5], "beta": 0.04, "num_iterations": 2})
    recipe, training = result["read"], result["read"].training
    assert (recipe.method, recipe.rewards[0].weight, differing(result)) == ("grpo", 0.5, {"num_iterations"})
    assert (training.learning_rate, training.num_generations, training.beta, training.max_length) == (
        1e-6,
        8,
        0.04,
        None,
    )
    assert result["plan_id"] and recipe.rewards[0].name.endswith("/mine.py:short")
    result = ported(AXOLOTL | {"rl": "grpo", "trl": {"reward_funcs": ["accuracy_reward"], "num_generations": 4}})
    assert result["plan_id"] is None and "accuracy_reward" in result["to_do"][0]
    assert result["read"].training.num_generations == 4
    assert differing(ported(TRL | {"num_generations": 4})) == {"reward_funcs"}
    same = {"top_p": 0.9, "top_k": 20, "min_p": 0.05, "scale_rewards": "batch", "use_bias_correction_kl": False}
    result = ported(TRL | {"reward_funcs": ["mine.short"]} | same)
    assert result["read"].training.model_dump(include=set(same)) == same and not differing(result)
    result = ported(TRL | {"reward_funcs": ["mine.short"], "top_k": -1, "min_p": None, "scale_rewards": False})
    assert (result["read"].training.top_k, result["read"].training.scale_rewards, differing(result)) == (
        0,
        "none",
        set(),
    )


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        (FACTORY | {"stage": "ppo"}, 'trains by "ppo"'),
        (AXOLOTL | {"reward_model": True}, 'trains by "rm"'),
        ({"learning_rate": 1e-4, "dataset_name": "train.jsonl"}, "--model NAME"),
        ({"base_model": "./model"}, "--data FILE"),
        (AXOLOTL | {"datasets": 5}, "datasets is 5. It must be a list"),
        ({"name": "a workflow"}, "no key of TRL"),
        ({"model": "./model", "dataset": "train.jsonl", "output_dir": "run"}, "a recipe already"),
    ],
)
def test_what_cannot_be_ported_is_refused_and_leaves_no_recipe(theirs, words):
    assert words in ported(theirs, status=2)["error"]
    assert not Path("recipe.yaml").exists()


def test_dataset_info_gives_files_columns_and_weights_from_any_folder(monkeypatch, tmp_path):
    theirs = FACTORY | {"dataset": "chats, faq", "mix_strategy": "interleave_under", "interleave_probs": "0.75,0.25"}
    write(theirs, "examples/lora/sft.yaml")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert command("init", "--from", "../examples/lora/sft.yaml", "--json").json["rows"] == 60
    sources = [(Path(each.path).name, each.weight, each.columns) for each in read_recipe(Path("recipe.yaml")).dataset]
    assert sources == [("train.jsonl", 0.75, {}), ("faq.jsonl", 0.25, {"instruction": "Q", "output": "A"})]


def test_held_out_files_and_an_axolotl_format_keep_their_columns():
    kind = {
        "field_instruction": "Q",
        "field_output": "A",
        "system_prompt": "Be brief.",
        "format": "[INST] {instruction}",
    }
    theirs = {"datasets": [{"path": "json", "data_files": "data/faq.jsonl", "type": kind}]}
    result = ported(AXOLOTL | theirs | {"test_datasets": AXOLOTL["datasets"]})
    assert (result["rows"], result["held_out_rows"], differing(result)) == (20, 40, {"datasets.0.type.format"})
    assert command("inspect", "recipe.yaml", "--json").json["examples"][0]["trained_text"] == "So.<|im_end|>"
    assert "Be brief." in Path("recipe.yaml").read_text()


def test_the_recipe_is_written_with_what_to_do_when_model_and_rows_are_elsewhere():
    theirs = FACTORY | {"model_name_or_path": "nobody/model", "dataset": "remote", "save_strategy": "epoch"}
    result = ported(theirs)
    assert result["plan_id"] is None and result["read"].dataset.files == ["en/*train_sft[-.]*"]
    steps = "\n".join(result["to_do"])
    assert all(words in steps for words in ("nobody/model", "nobody/rows", "allow_download", "checkpoint.every_steps"))
    Path("data/dataset_info.json").unlink()
    assert "dataset_info.json" in ported(theirs)["to_do"][0]


def test_the_command_line_overrides_and_fills_in():
    theirs = FACTORY | {"model_name_or_path": "nobody/model", "model_revision": "v1", "dataset": "absent"}
    flags = ["--model", shared_tiny_model(), "--data", "data/faq.jsonl", "--column", "prompt=Q", "--column"]
    result = ported(theirs, *flags, "completion=A", "--set", "training.global_batch_size=5", "--set", "lora=null")
    recipe = result["read"]
    assert (result["rows"], result["total_updates"], result["to_do"]) == (20, 12, [])
    assert (recipe.model.revision, recipe.lora) == (None, None)
    assert ported({"learning_rate": 1e-4}, "--model", "./model", "--data", "train.jsonl")["rows"] == 40


def test_column_flags_go_to_the_dataset_whose_columns_are_unknown():
    theirs = AXOLOTL | {"datasets": [{"path": "train.jsonl"}, {"path": "data/faq.jsonl"}]}
    flags = ported(theirs, status=2)["error"].splitlines()[-1].split()
    assert flags == ["--column", "prompt=Q", "--column", "completion=A"]
    assert ported(theirs, *flags)["rows"] == 60


def test_no_secret_is_shown_or_written_and_the_files_text_stays_text():
    theirs = {"hub_token": "s3cret", "comet_api_key": "s3cret", "my_key": "s3cret", "a\nseed: 1 \x1b[2J": 1}
    theirs |= {"datasets": [{"path": "https://me:s3cret@example.com/a.jsonl?key=s3cret"}], "default_system": "a\n# b"}
    shown = command("init", "--from", write(AXOLOTL | theirs))
    assert "s3cret" not in shown.stdout + shown.stderr + Path("recipe.yaml").read_text()
    assert "\x1b" not in shown.stdout
    recipe = read_recipe(Path("recipe.yaml"))
    assert (recipe.seed, recipe.data.system) == (42, "a\n# b")


def test_an_earlier_output_folder_is_left_alone():
    Path("saves/checkpoint-5").mkdir(parents=True)
    assert Path(ported(FACTORY | {"output_dir": "saves"})["read"].output_dir) == Path.cwd() / "runs/recipe"


@pytest.mark.parametrize(("theirs", "tool"), [(TRL, "TRL"), (AXOLOTL, "Axolotl"), (FACTORY, "LLaMA-Factory")])
@pytest.mark.parametrize("verb", ["plan", "train"])
def test_a_whole_configuration_given_as_a_recipe_gets_one_line_with_a_command_that_works(theirs, tool, verb):
    name = write(theirs | {"learning_rate": 1e-4, "output_dir": "out"}, "their file.yml")
    (line,) = command(verb, name, status=2).stderr.splitlines()
    assert f"a configuration for {tool}" in line
    assert command(*shlex.split(line.partition("run: sealrun ")[2]), "--json").json["plan_id"]


PAIRS = {"datasets": [{"path": "pairs.jsonl", "type": "chat_template.default"}]}


@pytest.mark.parametrize(
    ("theirs", "method", "training"),
    [
        (TRL | {"dataset_name": "pairs.jsonl", "use_peft": True}, "dpo", {"learning_rate": 1e-6, "beta": 0.1}),
        (
            TRL | {"dataset_name": "pairs.jsonl", "loss_type": ["ipo", "sft"], "loss_weights": [1.0, 0.5], "beta": 0.3},
            "dpo",
            {"loss_type": "ipo", "sft_weight": 0.5, "beta": 0.3},
        ),
        (
            TRL | {"dataset_name": "pairs.jsonl", "loss_type": "simpo", "simpo_gamma": 1.0, "cpo_alpha": 0},
            "dpo",
            {"loss_type": "simpo", "simpo_gamma": 1, "sft_weight": 0, "beta": 0.1},
        ),
        (TRL | {"dataset_name": "labelled.jsonl", "beta": 0.2}, "kto", {"beta": 0.2}),
        (
            AXOLOTL | PAIRS | {"rl": "orpo", "orpo_alpha": 0.2},
            "dpo",
            {"loss_type": "orpo", "beta": 0.2, "sft_weight": 1},
        ),
        (AXOLOTL | PAIRS | {"rl": "kto", "kto_undesirable_weight": 2}, "kto", {"undesirable_weight": 2}),
        (
            FACTORY | {"stage": "dpo", "dataset": "ranked", "pref_loss": "sigmoid", "pref_beta": 0.5, "pref_ftx": 0.1},
            "dpo",
            {"beta": 0.5, "sft_weight": 0.1, "learning_rate": 5e-5},
        ),
        (FACTORY | {"stage": "kto", "dataset": "tagged", "kto_chosen_weight": 1.5}, "kto", {"desirable_weight": 1.5}),
    ],
)
def test_a_configuration_for_preferences_is_ported_and_plans(theirs, method, training):
    write_rows(Path("pairs.jsonl"), pairs(20))
    write_rows(Path("labelled.jsonl"), labelled(20))
    write_rows(Path("data/own.jsonl"), [{"q": f"{n}?", "a": "yes", "b": "no", "ok": n % 2} for n in range(20)])
    ranked = {"file_name": "own.jsonl", "ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}}
    tagged = {"file_name": "own.jsonl", "columns": {"prompt": "q", "response": "a", "kto_tag": "ok"}}
    Path("data/dataset_info.json").write_text(json.dumps({"ranked": ranked, "tagged": tagged}))
    result = ported(theirs)
    recipe = result["read"]
    assert (recipe.method, recipe.training.model_dump(include=set(training))) == (method, training)
    assert result["plan_id"] and not differing(result) and not (recipe.lora and recipe.lora.dropout)


@pytest.mark.parametrize("theirs", [{"loss_type": "hinge"}, {"loss_type": ["sigmoid", "ipo"]}, {"ld_alpha": 0.5}])
def test_a_preference_loss_that_a_recipe_cannot_say_stands_out(theirs):
    write_rows(Path("pairs.jsonl"), pairs(20))
    assert differing(ported(TRL | {"dataset_name": "pairs.jsonl"} | theirs)) == set(theirs)
