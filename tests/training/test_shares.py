"""The same bits on any number of workers."""

import json
import signal

import pytest
import torch
from support.agents import table_recipe
from support.buckets import OVERLAPPED, overflow_at_first
from support.preferences import labelled, pairs, preference_recipe
from support.pretraining import pretrain_recipe, run
from support.processes import on_ranks, start_ranks
from support.recipes import grpo_recipe, read_lines, sums, training_lines, write_recipe, write_rows
from support.speech import coded_rows, write_speech_recipe
from support.steppers import events
from support.tiny import save_tiny_model

import sealrun
from sealrun.errors import InputError
from sealrun.operations import planning

DROPOUT = {"r": 4, "dropout": 0.2}
EPOCHS = {"max_steps": None, "num_train_epochs": 2}
EVERY_STEP = {"checkpoint": {"every_steps": 1}}
HELD_OUT = {"dataset": "dev.jsonl", "every_steps": 1}
IN_BUCKETS = {"program": "support.buckets:main"}
BY_THE_BATCH = "sum(ids) % 7 + len(completions) * len(text) + completions.index(text)"
"""A reward that is another if it is called with other company."""


def sft(folder, name, training=None, **keys):
    """Eleven rows in batches of five: the last batch has fewer rows than there are shares."""
    write_rows(folder / "dev.jsonl", sums(5, start=30))
    (folder / "score.py").write_text(
        "def score(completions, **_):\n    return [len(completions) / 7] * len(completions)"
    )
    steps = EPOCHS | {"global_batch_size": 5} | (training or {})
    evaluation = HELD_OUT | {"scorer": "score.py:score", "max_new_tokens": 2}
    keys = {"lora": DROPOUT, "evaluation": evaluation} | keys
    return write_recipe(folder, name, sums(11), training=steps, **EVERY_STEP, **keys)


def grpo(folder, name, training=None, lora=DROPOUT):
    """Shares cut through groups, and the last batch has one group of three."""
    write_rows(folder / "dev.jsonl", [{"prompt": f"ask {n}", "number": n} for n in range(5)])
    rows = [{"prompt": "say" + " so" * n, "number": n} for n in range(5)]
    steps = EPOCHS | {"global_batch_size": 9, "num_generations": 3, "beta": 0.1} | (training or {})
    keys = {"rows": rows, "lora": lora, "evaluation": HELD_OUT}
    return grpo_recipe(folder, name, BY_THE_BATCH, training=steps, **EVERY_STEP, **keys)


def grpo_on_kept_prompts(folder, name):
    """With no dropout, training goes on from the prompts that were sampled from."""
    return grpo(folder, name, lora={"r": 4})


def grpo_in_fp16(folder, name):
    return grpo(folder, name, {"fp16": True, "use_cpu": True}, lora={"r": 4})


def dpo(folder, name, method="dpo", rows=pairs, lora=None):
    """The reference's numbers are computed by four workers, and read back by the others."""
    write_rows(folder / "dev.jsonl", rows(5, start=30))
    keys = {"rows": rows(11), "lora": lora, "evaluation": HELD_OUT, "training": EPOCHS | {"global_batch_size": 5}}
    return preference_recipe(folder, name, method, **EVERY_STEP, **keys)


def kto(folder, name):
    return dpo(folder, name, "kto", labelled, DROPOUT)


def agent(folder, name):
    """Its tools take random times. Shares cut through groups, and through those that are drawn again."""
    return table_recipe(folder, name, training={"max_steps": 4})


def pretraining(folder, name, family="llama", config=None, training=None, **keys):
    steps = {"max_steps": None, "num_train_epochs": 1, "global_batch_size": 6} | (training or {})
    rows = [{"text": f"{n} and {n} make {2 * n}."} for n in range(10)]
    keys |= {"rows": rows, "evaluation": HELD_OUT, "training": steps, **EVERY_STEP}
    return pretrain_recipe(folder, name, family, {"attention_dropout": 0.2} | (config or {}), **keys)


def speech(folder, name):
    write_rows(folder / "dev.jsonl", coded_rows(5, start=20))
    keys = {"training": EPOCHS | {"global_batch_size": 5}, "lora": DROPOUT, "evaluation": HELD_OUT}
    return write_speech_recipe(folder, name, coded_rows(11), **EVERY_STEP, **keys)


def sft_in_few_bits(folder, name):
    """fp16, whose first scale overflows, with gradients sent in bf16 and moments in 8 bits."""
    if not (folder / "wide").exists():
        save_tiny_model(folder / "wide", intermediate_size=160)
    steps = {"fp16": True, "use_cpu": True, "optim": "adamw_8bit", "learning_rate": 1e-3}
    runtime = {"gradient_dtype": "bfloat16"}
    return sft(folder, name, steps, model=str(folder / "wide"), lora=None, runtime=runtime)


def experts(folder, name):
    return pretraining(
        folder, name, "qwen3_moe", training={"router_aux_loss_coef": 0.1, "gradient_checkpointing": True}
    )


def logs(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.jsonl") if path.name != "events.jsonl"}


def one_update(recipe):
    return recipe, "--set", "runtime.max_invocation_seconds=0.001"


def kill(ranks):
    for rank in ranks:
        rank.send(signal.SIGKILL)
    assert {rank.wait().status for rank in ranks} == {-signal.SIGKILL}, ranks[0].stderr


def slow(*writers):
    return [pytest.param(write, marks=pytest.mark.slow) for write in writers]


@pytest.mark.parametrize(
    "write",
    [
        sft,
        grpo_on_kept_prompts,
        *slow(grpo, agent, dpo, kto, pretraining, speech, sft_in_few_bits, grpo_in_fp16, experts),
    ],
)
def test_a_run_killed_on_four_workers_and_finished_on_one_then_three_has_the_same_bits(tmp_path, monkeypatch, write):
    overflow_at_first(monkeypatch)
    recipe, folder = write(tmp_path, "run"), tmp_path / "run"
    unbroken = run_in(tmp_path, write(tmp_path, "unbroken"), shares=4)
    ranks = start_ranks(4, "train", recipe, env={"HANG_IN_UPDATE": "3"}, **IN_BUCKETS)
    ranks[0].wait_until((folder / "checkpoints/step-00000002").exists)
    kill(ranks)
    assert run(recipe, pause_after=3)["steps"] == 3 < unbroken["steps"]
    leader = on_ranks(3, "train", recipe, "--json", **IN_BUCKETS)
    result = leader.json

    assert OVERLAPPED in leader.stderr
    assert (result["weights_sha256"], result["same_bits"]) == (unbroken["weights_sha256"], True)
    assert logs(folder) == logs(tmp_path / "unbroken") and result["metrics"] == unbroken["metrics"] != {}
    starts = [event["execution"] for event in read_lines(folder / "events.jsonl") if "execution" in event]
    assert [(start["workers"], start["shares"]) for start in starts] == [(4, 4), (1, 4), (3, 4)]
    replayed = sealrun.verify(folder, replay=True, workers=1, from_step=0)["replay"]
    assert (replayed["ok"], replayed["to_step"], replayed["execution_changes"]) == (True, result["steps"], [])
    if write in (sft_in_few_bits, grpo_in_fp16):
        assert training_lines(folder)[0]["loss_scale"] < 2**24


def run_in(folder, recipe, pause_after=None, **runtime):
    """In this process, with some runtime keys added to a copy of the recipe."""
    keys = json.loads(recipe.read_text())
    (changed := folder / "changed.json").write_text(json.dumps(keys | {"runtime": keys.get("runtime", {}) | runtime}))
    return run(changed, pause_after=pause_after)


def test_shares_change_only_the_rounding_and_the_dropout_masks(tmp_path):
    def curve(shares, lora):
        name = f"{shares}-{len(lora)}"
        run(write_recipe(tmp_path, name, lora=lora, runtime={"shares": shares}))
        return [line[key] for line in training_lines(tmp_path / name) for key in ("loss", "grad_norm")]

    assert curve(7, {"r": 4}) == pytest.approx(curve(1, {"r": 4}), rel=1e-5)
    assert curve(2, DROPOUT) != pytest.approx(curve(1, DROPOUT), rel=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_compiled_layers_give_the_same_bits_on_one_worker_and_on_two(tmp_path):
    keys = {"lora": DROPOUT, "training": {"use_cpu": True}, "runtime": {"compile": True, "shares": 3}}
    alone = run(write_recipe(tmp_path, "alone", **keys))
    result = on_ranks(2, "train", write_recipe(tmp_path, **keys), "--json", **IN_BUCKETS).json
    assert (result["weights_sha256"], result["execution"]["path"]) == (alone["weights_sha256"], "compiled")


def test_more_workers_than_shares_cut_afresh_and_give_up_the_same_bits(tmp_path):
    recipe, folder = write_recipe(tmp_path, runtime={"shares": 1}), tmp_path / "run"
    assert run(recipe, pause_after=1)["same_bits"]
    paused = on_ranks(2, "train", *one_update(recipe), "--json", status=75)
    assert "2 workers are too many for 1 share," in paused.stderr and paused.json["same_bits"] is False
    result = run(recipe)
    assert (result["execution"]["shares"], result["same_bits"]) == (2, False)
    assert [(event["before"], event["after"]) for event in events(folder, "shares_cut_afresh")] == [(1, 2)]
    assert [event["changes"] for event in events(folder, "execution_changed")] == [["shares: 1 -> 2"]]


def test_a_start_on_too_many_workers_that_sealed_nothing_costs_no_bits(tmp_path):
    recipe = write_recipe(tmp_path)
    run(recipe, pause_after=1)
    ranks = start_ranks(2, "train", recipe, env={"HANG_IN_UPDATE": "2"}, **IN_BUCKETS)
    ranks[0].wait_until(lambda: "Resuming" in ranks[0].stderr)
    kill(ranks)
    result = run(recipe)
    assert events(tmp_path / "run", "shares_cut_afresh")
    assert (result["execution"]["shares"], result["same_bits"]) == (1, True)


def test_a_resume_keeps_the_shares_unless_the_recipe_asks_for_others(tmp_path):
    recipe = write_recipe(tmp_path)
    results = [
        run_in(tmp_path, recipe, step, **keys) for step, keys in enumerate([{"shares": 3}, {}, {"shares": 2}], 1)
    ]
    assert [(each["execution"]["shares"], each["same_bits"]) for each in results] == [(3, True), (3, True), (2, False)]


def test_a_resume_keeps_the_thread_count_unless_the_recipe_asks_for_another(tmp_path):
    recipe, own = write_recipe(tmp_path, training={"use_cpu": True}), torch.get_num_threads()
    asked = [{"threads": own + 1}, {}, {"threads": own}]
    results = [run_in(tmp_path, recipe, step, **keys) for step, keys in enumerate(asked, 1)]
    found = [(each["execution"]["threads"], each["same_bits"]) for each in results]
    assert found == [(own + 1, True), (own + 1, True), (own, False)]
    assert len(events(tmp_path / "run", "threads_kept")) == 1 and torch.get_num_threads() == own


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("FSDP", {"runtime": {"parallelism": "fsdp"}}),
        ("decentralized workers", {"decentralized": {"num_models": 2}}),
        pytest.param("the TRL engine", {"runtime": {"engine": "trl"}}, marks=pytest.mark.slow),
    ],
)
def test_what_is_exempt_from_shares_says_so(tmp_path, name, keys):
    write = pretrain_recipe if "decentralized" in keys else write_recipe
    result = run_in(tmp_path, write(tmp_path, training={"max_steps": 1}, **keys), shares=3)
    [event] = events(tmp_path / "run", "shares_exempt")
    assert f"With {name}, runtime.shares has no effect" in event["message"] and "shares" not in result["execution"]


@pytest.mark.parametrize("shares", [0, 1.5, 10**9])
def test_a_count_of_shares_that_cannot_be_is_refused(tmp_path, shares):
    with pytest.raises(InputError, match=r"runtime\.shares"):
        planning.plan(write_recipe(tmp_path, runtime={"shares": shares}))
