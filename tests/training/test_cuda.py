"""What `make gpu-check` runs beside the parity tests."""

import copy

import pytest
import torch
from support.gradients import assert_same, branching, network_of, one_row_at_a_time, through, with_adapter
from support.recipes import grpo_recipe, write_recipe
from support.tiny import save_tiny_model, tiny_model

import sealrun
from sealrun.operations import planning, training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")
QWEN3_600M = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("qwen"), "qwen3", **QWEN3_600M))


def test_tree_gradients_equal_plain_ones():
    model = with_adapter(tiny_model("qwen3", **QWEN3_600M)).cuda()
    expected = one_row_at_a_time(copy.deepcopy(model), branching())
    assert_same(through(network_of(model, max_tokens=128), branching()), expected)


@pytest.mark.parametrize("write", [write_recipe, grpo_recipe])
@pytest.mark.parametrize("lora", [{"r": 16, "dropout": 0.1}, None])
def test_a_bf16_run_resumes_to_the_same_bits(tmp_path, qwen, write, lora):
    steps = {"bf16": True, "gradient_checkpointing": True, "learning_rate": 1e-4}
    keys = {"model": qwen, "lora": lora, "training": steps}
    if write is grpo_recipe:
        keys["reward"] = "sum(ids) % 7"
    unbroken = sealrun.train(write(tmp_path, "unbroken", **keys))
    training.train(planning.plan(recipe := write(tmp_path, **keys)), pause_after=2)
    assert sealrun.train(recipe)["weights_sha256"] == unbroken["weights_sha256"] != unbroken["initial_weights_sha256"]
