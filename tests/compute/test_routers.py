"""The load-balancing loss, and the probe of a mixture of experts."""

import copy
import re

import pytest
import torch
from support.gradients import assert_same, branching, network_of
from support.in_process import command
from support.recipes import grpo_recipe, training_lines, write_recipe, write_rows
from support.tiny import shared_tiny_model, tiny_model
from support.towers import checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

from sealrun.compute.kernels import tiles
from sealrun.compute.layers import take_over
from sealrun.compute.network import Network
from sealrun.compute.passes import Group
from sealrun.compute.probe import settle
from sealrun.compute.routers import Balance, routers
from sealrun.errors import InputError


def own_loss(model, ids):
    return model(torch.tensor([ids[:-1]]), output_router_logits=True).aux_loss


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe"])
def test_the_loss_is_that_of_transformers_for_each_row_however_the_passes_are_cut(family):
    own, rows = AutoModelForCausalLM.from_pretrained(checkpoint(family)), branching()[:8]
    network = Network(copy.deepcopy(own))
    (total := sum(own_loss(own, ids) for ids, _ in rows)).backward()
    reached = [name for name, weight in own.named_parameters() if weight.grad is not None]
    expected = total.item(), torch.cat([own.get_parameter(name).grad.flatten() for name in reached])
    network.balance = Balance(network.causal_lm)
    assert not settle(network, "fused")
    for network.path, network.max_tokens, recompute, prefilled in [
        ("fused", 4096, False, False),
        ("fused", 50, True, False),
        ("blocks", 4096, False, True),
        ("plain", 200, True, False),
    ]:
        take_over(network.causal_lm, recompute=recompute)
        network.zero_grad()
        trunk, found = network.extend(None, [row.ids[:50] for row in rows]) if prefilled else None, 0
        for _, outputs in network.passes([Group([row]) for row in rows], trunk=trunk, balances=True):
            outputs[-1].backward()
            found += outputs[-1].item()
        slopes = torch.cat([network.model.get_parameter(name).grad.flatten() for name in reached])
        assert_same((found, slopes), expected, tolerance=1e-4)


def test_a_run_adds_the_mean_loss_of_its_rows_and_logs_it(tmp_path):
    folder, texts = checkpoint("qwen3_moe"), ["one and two", "one and three", "four"]
    write_rows(tmp_path / "train.jsonl", [{"prompt": text, "completion": "!"} for text in texts])
    lines = []
    for name, weight in [("off", 0), ("on", 0.5)]:
        training = {"max_steps": 1, "global_batch_size": 3, "router_aux_loss_coef": weight}
        command("train", write_recipe(tmp_path, name, model=str(folder), training=training, lora=None))
        lines += training_lines(tmp_path / name)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chats = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n!<|im_end|>" for text in texts]
    expected = sum(own_loss(model, tokenizer.encode(chat)).item() for chat in chats) / 3
    off, on = lines
    assert "aux_loss" not in off and on["aux_loss"] == pytest.approx(expected, rel=1e-5)
    assert on["loss"] == pytest.approx(off["loss"] + 0.5 * expected, rel=1e-5)


def test_grpo_balances_rollouts_that_have_no_advantage(tmp_path):
    training = {"max_steps": 1, "router_aux_loss_coef": 0.5}
    command("train", grpo_recipe(tmp_path, reward="1.0", model=str(checkpoint("mixtral")), training=training))
    [line] = training_lines(tmp_path / "run")
    assert line["no_signal_share"] == 1 and line["grad_norm"] > 0
    assert line["loss"] == pytest.approx(0.5 * line["aux_loss"]) and line["aux_loss"] == pytest.approx(2, abs=0.5)


@pytest.mark.parametrize(
    ("family", "keys", "words"),
    [
        ("llama", {}, "has no router"),
        ("gpt_oss", {"runtime": {"engine": "trl"}}, "cannot run training.router_aux_loss_coef"),
        ("gpt_oss", {"method": "speech"}, "belongs to method sft, grpo, dpo, kto or pretrain"),
    ],
)
def test_planning_refuses_the_loss_where_it_cannot_work(tmp_path, family, keys, words):
    recipe = write_recipe(tmp_path, model=str(shared_tiny_model(family)), training={"router_aux_loss_coef": 1}, **keys)
    assert words in re.sub(r"\s+", " ", command("plan", recipe, status=2).stderr)


def test_routers_that_choose_in_another_way_are_refused():
    with pytest.raises(InputError, match="defines no such loss"):
        Balance(AutoModelForCausalLM.from_pretrained(checkpoint("llama4")))


@pytest.mark.parametrize("broken", [False, True])
def test_near_ties_in_bf16_cost_no_path_and_hide_no_fault(broken, monkeypatch):
    model = tiny_model("gpt_oss", num_local_experts=16, initializer_range=0.12)
    for router in routers(model):  # the experts' logits differ by little more than rounding does
        router.weight.data = router.weight.data[:1] + router.weight.data / 20
        router.bias.data.zero_()
    with monkeypatch.context() as patch:
        patch.setattr("sealrun.compute.probe.routers", lambda _: {})
        assert broken or network_of(copy.deepcopy(model), dtype=torch.bfloat16).path == "blocks"
    if broken:
        backward = tiles._backward
        monkeypatch.setattr(tiles, "_backward", lambda *given: [0.8 * part for part in backward(*given)])
    before = copy.deepcopy(model.state_dict())
    assert network_of(model, dtype=torch.bfloat16).path == ("blocks" if broken else "fused")
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
