import shutil
import subprocess
import sys

import pytest
from support.families import family_tokenizer
from support.pretraining import WINDOW, documents, pretrain_recipe, token_row
from support.tiny import shared_tiny_model, tiny_config, tiny_tokenizer

from sealrun.errors import InputError
from sealrun.operations.planning import plan

WINDOWS = (len(token_row(documents(30))) - 1) // WINDOW
FOUR = {"num_models": 4}


@pytest.mark.parametrize(
    ("length", "decentralized", "windows"),
    [
        ({}, None, WINDOWS),
        ({"max_tokens": 19 * WINDOW + 7}, None, 19),
        ({"max_tokens": 19 * WINDOW}, FOUR, 16),
        ({"max_tokens": 19 * WINDOW, "max_steps": 1}, None, 8),
        ({"num_train_epochs": 2}, None, 2 * WINDOWS),
        ({"num_train_epochs": 1, "max_tokens": 10**9}, None, WINDOWS),
    ],
)
def test_a_run_is_as_long_as_its_tightest_limit(tmp_path, length, decentralized, windows):
    planned = plan(pretrain_recipe(tmp_path, training={"max_steps": None} | length, decentralized=decentralized))
    assert (planned.rows, planned.stages[0].presentations) == (30, windows)
    assert (planned.total_updates, planned.to_json()["details"]) == (-(-windows // 8), {"tokens_per_row": WINDOW})


def test_planning_epochs_imports_neither_torch_nor_transformers(tmp_path):
    steps = {"max_steps": None, "num_train_epochs": 1, "max_length": None, "global_batch_size": 1}
    recipe = pretrain_recipe(tmp_path, model=str(shared_tiny_model()), rows=[{"text": "a" * 3071}], training=steps)
    script = "import sys, sealrun; print(sealrun.plan(sys.argv[1])['total_updates'], *sys.modules)"
    updates, *modules = subprocess.check_output([sys.executable, "-c", script, recipe], text=True).split()
    assert updates == "3" and not {"torch", "transformers"} & set(modules)


def test_epochs_without_a_tokenizer_json_are_refused_and_a_budget_is_not(tmp_path):
    base = shutil.copytree(shared_tiny_model(), tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer.json"))
    assert plan(pretrain_recipe(tmp_path, model=str(base))).total_updates == 4
    with pytest.raises(InputError, match="Give the length as max_steps"):
        plan(pretrain_recipe(tmp_path, model=str(base), training={"num_train_epochs": 1}))


def test_each_decentralized_setting_is_part_of_the_id(tmp_path):
    changes = [{}, {"num_models": 2}, {"scheme": "atc"}, {"topology": "complete"}]
    changes += [{"adaptive_consensus": {"start_frac": 0.5, "p": power}} for power in (1, 2)]
    sections = [None, *(FOUR | change for change in changes)]
    assert len({plan(pretrain_recipe(tmp_path, decentralized=section)).plan_id for section in sections}) == 7


def test_held_out_text_that_is_also_trained_on_is_reported(tmp_path):
    planned = plan(pretrain_recipe(tmp_path, rows=[{"text": "other"}, {"text": documents(5, seed=1)[2]}]))
    assert planned.shared_prompts == 1 and "dev.jsonl, line 3 and train.jsonl, line 2" in planned.notes[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"decentralized": {"num_models": 3}}, "does not divide the global batch of 8"),
        ({"decentralized": FOUR, "slurm": {"nodes": 3}}, "3 processes cannot share"),
        ({"decentralized": FOUR, "training": {"max_tokens": 31}}, "needs at least 32 tokens"),
        ({"decentralized": FOUR, "runtime": {"gradient_dtype": "bfloat16"}}, "sends weights"),
        ({"decentralized": FOUR | {"topology": "ring"}}, "one_peer_ring"),
        ({"config": {"max_position_embeddings": None}, "training": {"max_length": None}}, "Set training.max_length"),
        (
            {"data": {"system": "Be brief."}},
            "data.system belongs to method sft, grpo, dpo or kto, and method is pretrain",
        ),
        ({"evaluation": {"split": 0.1, "scorer": "exact"}}, "evaluation.scorer has no use"),
    ],
)
def test_a_recipe_that_cannot_be_pretrained_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        plan(pretrain_recipe(tmp_path, **keys))


def test_the_document_start_is_what_the_tokenizer_adds_unless_that_is_eos(tmp_path):
    def start(folder):
        model = {"config": tiny_config(), "tokenizer": f"./{folder}"}
        return plan(pretrain_recipe(tmp_path, model=model)).details.document_start

    family_tokenizer(None, ["</s>", "</s>"]).save_pretrained(tmp_path / "same")
    tiny_tokenizer(bos_token="<|endoftext|>").save_pretrained(tmp_path / "unused")
    (tmp_path / "pieces").mkdir()
    (tmp_path / "pieces/tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": {"content": "<s>"}}')
    assert [start("same"), start("unused"), start("pieces")] == [None, None, ["<s>"]]
