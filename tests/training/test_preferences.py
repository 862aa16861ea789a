"""DPO and KTO. test_shares.py and the soak have them on several workers."""

import json
import math
import shutil
import signal

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from support.gradients import assert_same, gradient
from support.preferences import labelled, pairs, preference_recipe
from support.pretraining import run
from support.processes import start_ranks
from support.recipes import read_lines, sums, training_lines, write_recipe, write_rows
from support.steppers import events
from support.tiny import CHATML, save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import sealrun
from sealrun.errors import InputError
from sealrun.operations import planning
from sealrun.operations.extension import extended
from sealrun.operations.training import train
from sealrun.runs.interfaces import say_nothing
from sealrun.training.references import KeptReference
from sealrun.training.stepper import Training
from sealrun.training.workers import Workers

ROWS = 6
EVERY_STEP = {"checkpoint": {"every_steps": 1}}
CONSTANT = {"lr_scheduler_type": "constant"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """TRL also trains whatever follows a turn's last token, so this template has nothing there."""
    return str(save_tiny_model(tmp_path_factory.mktemp("base"), template=CHATML.replace("<|im_end|>\n", "<|im_end|>")))


def as_turns(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    return {key: [{"role": roles[key], "content": text}] if key in roles else text for key, text in row.items()}


def stepper(recipe):
    return Training(planning.plan(recipe), Workers(torch.device("cpu")), None, say_nothing)


def moved(folder, base, method, rows, training, lora=None):
    """One update of all the rows, in several passes and shares, after the weights have left the reference's."""
    keys = {"model": base, "rows": rows, "lora": lora, "runtime": {"max_tokens_per_pass": 80, "shares": 2}}
    ours = stepper(preference_recipe(folder, method=method, training={"global_batch_size": ROWS} | training, **keys))
    torch.manual_seed(1)
    for weight in ours.objective.network.parameters():
        if weight.requires_grad:
            weight.data += 0.03 * torch.randn_like(weight)
    return ours


def trl_trainer(kind, config, ours, base, folder, rows, lora=None, **settings):
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = kind(
        AutoModelForCausalLM.from_pretrained(base),
        args=config(output_dir=str(folder / "trl"), per_device_train_batch_size=ROWS, **usual, **settings),
        train_dataset=Dataset.from_list(list(map(as_turns, rows))),
        processing_class=AutoTokenizer.from_pretrained(base),
        **({"peft_config": LoraConfig(r=lora["r"], lora_alpha=16, target_modules="all-linear")} if lora else {}),
    )
    trainer.model.load_state_dict(ours.objective.network.model.state_dict())
    return trainer


def theirs(trainer, examples):
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(examples))
    loss.backward()
    return loss.item(), gradient(trainer.model)


@pytest.mark.parametrize(
    ("training", "settings", "lora"),
    [
        ({}, {}, None),
        ({"beta": 0.3}, {"beta": 0.3}, {"r": 4}),
        ({"loss_type": "ipo"}, {"loss_type": ["ipo"]}, None),
        ({"loss_type": "robust", "label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}, None),
        ({"sft_weight": 0.4}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.4]}, None),
    ],
)
def test_dpo_has_the_loss_gradient_and_metrics_of_trl(tmp_path, base, training, settings, lora):
    ours = moved(tmp_path, base, "dpo", pairs(ROWS), training, lora)
    trainer = trl_trainer(DPOTrainer, DPOConfig, ours, base, tmp_path, pairs(ROWS), lora, **settings)
    outcome = ours.backward(1)
    assert_same((outcome.loss, gradient(ours.objective.network)), theirs(trainer, list(trainer.train_dataset)))
    names = {"accuracy": "rewards/accuracies", "margin": "rewards/margins", "reward_chosen": "rewards/chosen"}
    for own, name in (names | {"logp_chosen": "logps/chosen", "logp_rejected": "logps/rejected"}).items():
        assert outcome.metrics[own] == pytest.approx(trainer._metrics["train"][name][0], abs=1e-5)


@pytest.mark.parametrize(
    ("training", "settings"),
    [
        ({}, {"beta": 2.0, "cpo_alpha": 0.0}),
        ({"beta": 1.0, "simpo_gamma": 1.2, "label_smoothing": 0.1}, {"cpo_alpha": 0.0}),
    ],
)
def test_simpo_has_the_loss_and_gradient_of_trl(tmp_path, base, training, settings):
    training = training | {"loss_type": "simpo"}
    ours = moved(tmp_path, base, "dpo", pairs(ROWS), training)
    trainer = trl_trainer(CPOTrainer, CPOConfig, ours, base, tmp_path, pairs(ROWS), **training | settings)
    loss = ours.backward(1).loss
    assert_same((loss, gradient(ours.objective.network)), theirs(trainer, list(trainer.train_dataset)))


def test_orpo_is_the_odds_term_of_trl_and_an_sft_loss_on_the_answer_alone(tmp_path, base):
    ours = moved(tmp_path, base, "dpo", pairs(ROWS), {"loss_type": "orpo"})
    trainer = trl_trainer(ORPOTrainer, ORPOConfig, ours, base, tmp_path, pairs(ROWS))
    batch = trainer.data_collator(list(trainer.train_dataset))
    odds = trainer.odds_ratio_loss(*trainer.concatenated_forward(trainer.model, batch)[:2])[0]
    chosen = {name: batch[f"chosen_{name}"] for name in ("input_ids", "attention_mask", "labels")}
    (loss := trainer.model(**chosen).loss - odds.mean()).backward()
    assert_same((ours.backward(1).loss, gradient(ours.objective.network)), (loss.item(), gradient(trainer.model)))


@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_kto_has_the_loss_and_gradient_of_trl_on_the_same_mismatched_answers(tmp_path, base, loss_type):
    training = {"loss_type": loss_type, "beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.6}
    ours = moved(tmp_path, base, "kto", rows := labelled(ROWS), training)
    trainer = trl_trainer(KTOTrainer, KTOConfig, ours, base, tmp_path, rows, **training)
    examples = sorted(trainer.train_dataset, key=lambda example: example["prompt_ids"])
    for number, example in enumerate(examples if loss_type == "kto" else ()):
        [(ids, trained)] = ours.objective.scored(0, number)[1]
        assert ids[: trained[0]] == example["prompt_ids"]
        example["KL_completion_ids"] = ids[trained[0] :]
        assert example["KL_completion_ids"] in [other["completion_ids"] for other in examples if other is not example]
    outcome = ours.backward(1)
    assert_same((outcome.loss, gradient(ours.objective.network)), theirs(trainer, examples))
    if loss_type == "kto":
        assert 0.01 < outcome.metrics["kl"] == pytest.approx(trainer._metrics["train"]["kl"][0], abs=1e-5)


def test_a_pair_given_to_kto_is_a_good_and_a_bad_answer(tmp_path, base):
    sides = (("chosen", True), ("rejected", False))
    split = [
        {"prompt": row["prompt"], "completion": row[key], "label": good} for row in pairs(3) for key, good in sides
    ]
    found = []
    for rows in (pairs(3), split):
        ours = moved(tmp_path, base, "kto", rows, {"loss_type": "apo_zero_unpaired", "undesirable_weight": 2.0})
        found.append((ours.backward(1).loss, gradient(ours.objective.network)))
    assert_same(*found)


@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_a_prompt_is_computed_once_for_a_pair_by_the_model_and_by_its_reference(tmp_path, lora):
    rows = [{"prompt": chr(65 + n) * 200, "chosen": "yes", "rejected": "no"} for n in range(4)]
    ours, nodes = stepper(preference_recipe(tmp_path, rows=rows, lora=lora)), []
    embedding = ours.objective.network.causal_lm.get_input_embeddings()
    embedding.register_forward_hook(lambda _, given, __: nodes.append(given[0].numel()))
    outcome, models = ours.backward(1), 2 if lora else 1
    assert models * 800 < sum(nodes) < models * 0.6 * outcome.tokens
    assert ours.objective.model.frozen is None


@pytest.mark.parametrize("lora", [None, {"r": 4, "dropout": 0.3}])
@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_a_restart_at_every_step_gives_the_same_weights_and_logs(tmp_path, method, lora):
    keys = {"method": method, "lora": lora, "evaluation": {"split": 0.2, "every_steps": 2}}
    keys["training"] = {"max_steps": None, "num_train_epochs": 2, "global_batch_size": 3}
    unbroken = run(preference_recipe(tmp_path, "unbroken", **keys))
    recipe = preference_recipe(tmp_path, **keys)
    for step in range(1, unbroken["steps"]):
        assert run(recipe, pause_after=step)["steps"] == step
    assert run(recipe)["weights_sha256"] == unbroken["weights_sha256"]
    assert unbroken["metrics"]["eval_accuracy"] == 1 and unbroken["steps"] == 6
    for log in ["metrics.jsonl"] + ["reference.jsonl"] * (not lora):
        assert (tmp_path / "run" / log).read_bytes() == (tmp_path / "unbroken" / log).read_bytes()
    assert len(events(tmp_path / "run", "reference")) == (0 if lora else 1)
    assert sealrun.verify(tmp_path / "run", replay=True)["ok"]


def test_the_models_own_dropout_is_off_and_an_adapters_is_on(tmp_path):
    model = str(save_tiny_model(tmp_path / "noisy", "gpt2", resid_pdrop=0.5, attn_pdrop=0.5))
    weights = set()
    for name, lora in {"whole": None, "plain": {"r": 4}, "dropping": {"r": 4, "dropout": 0.5}}.items():
        weights.add(run(preference_recipe(tmp_path, name, model=model, lora=lora))["weights_sha256"])
        assert training_lines(tmp_path / name)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert len(weights) == 3


@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_after_sft_the_reference_is_the_tuned_model(tmp_path, lora):
    run(write_recipe(tmp_path, "sft", sums(8), training={"learning_rate": 0.05}))
    run(preference_recipe(tmp_path, model="./sft", lora=lora, evaluation={"dataset": "train.jsonl"}))
    first, last = training_lines(tmp_path / "run")[0], read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    found = sealrun.evaluate(tmp_path / "run", tmp_path / "train.jsonl")
    margins = [row["margin"] for row in found["results"]]
    assert found["reference"] == str(tmp_path / "sft/model") and found["score"] == last["eval_accuracy"]
    assert 0.1 * sum(margins) / len(margins) == pytest.approx(last["eval_margin"], abs=1e-4)


def test_the_reference_is_sealed_at_once_covers_only_what_is_shown_and_is_in_no_checkpoint(tmp_path):
    run(preference_recipe(tmp_path, rows=pairs(40), lora=None, training={"max_steps": 3}))
    run(write_recipe(tmp_path, "sft", sums(8), lora=None))
    folder, log = tmp_path / "run", tmp_path / "run/reference.jsonl"
    assert sum(len(line["rows"]) for line in read_lines(log)) == 12
    assert "reference.jsonl" in json.loads((folder / "seals/step-00000001.json").read_text())["logs"]
    ours, plain = (max((tmp_path / name).glob("checkpoints/*")) for name in ("run", "sft"))
    assert {path.name for path in ours.iterdir()} == {path.name for path in plain.iterdir()}
    log.write_text(log.read_text().replace("-2", "-3", 1))
    assert [problem["path"] for problem in sealrun.verify(folder)["problems"]] == ["reference.jsonl"]


@pytest.mark.parametrize("damage", [lambda text: "", lambda text: text[:-40], lambda text: text.replace("-2", "-3", 1)])
def test_a_reference_that_was_lost_or_changed_is_computed_again_with_the_same_bits(tmp_path, damage):
    unbroken = run(preference_recipe(tmp_path, "unbroken", lora=None))
    run(recipe := preference_recipe(tmp_path, lora=None), pause_after=1)
    log = tmp_path / "run/reference.jsonl"
    log.write_text(damage(log.read_text()))
    assert run(recipe)["weights_sha256"] == unbroken["weights_sha256"]
    assert sealrun.verify(tmp_path / "run")["ok"]


def test_a_run_that_is_restored_from_its_copy_does_not_compute_its_reference_again(tmp_path):
    unbroken = run(preference_recipe(tmp_path, "unbroken", lora=None))
    run(recipe := preference_recipe(tmp_path, lora=None, checkpoint={"remote": str(tmp_path / "copy")}), pause_after=2)
    shutil.rmtree(tmp_path / "run")
    assert run(recipe)["weights_sha256"] == unbroken["weights_sha256"]
    assert len(events(tmp_path / "run", "reference")) == 1


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_an_extension_gets_the_starting_models_numbers_for_its_new_rows(tmp_path, method):
    def recipe(name, steps):
        training = CONSTANT | {"max_steps": steps, "global_batch_size": 3}
        return preference_recipe(tmp_path, name, method, lora=None, training=training, **EVERY_STEP)

    straight = run(recipe("straight", 5))
    run(recipe("run", 2))
    assert train(extended(planning.plan(recipe("run", 5))))["weights_sha256"] == straight["weights_sha256"]
    assert {line["step"] for line in read_lines(tmp_path / "run/reference.jsonl")} == {1, 3}
    assert sealrun.verify(tmp_path / "run", replay=True)["ok"]


def test_a_ladder_of_mixtures_has_a_reference_for_every_row(tmp_path):
    for number, name in enumerate("abc"):
        write_rows(tmp_path / f"{name}.jsonl", pairs(5, 10 * number))
    mixture = [{"path": "a.jsonl", "weight": 3}, {"path": "b.jsonl", "weight": 1}]
    stages = [{"name": "mixed", "dataset": mixture, "max_steps": 4}, {"name": "last", "dataset": "c.jsonl"}]
    training = {"max_steps": None, "learning_rate": 1e-12}
    run(preference_recipe(tmp_path, dataset=None, stages=stages, lora=None, training=training))
    assert [line["loss"] for line in training_lines(tmp_path / "run")] == pytest.approx([math.log(2)] * 6, abs=1e-5)


def test_an_adapter_on_four_bits_starts_at_its_reference_and_learns(tmp_path):
    model = {
        "name": str(save_tiny_model(tmp_path / "wide", hidden_size=64, intermediate_size=64)),
        "quantization": "nf4",
    }
    result = run(preference_recipe(tmp_path, model=model, evaluation={"split": 0.2}))
    assert training_lines(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert result["metrics"]["eval_loss"] < 0.6


def test_a_cut_keeps_a_pair_only_if_its_answers_still_differ(tmp_path):
    late = {"prompt": "late", "chosen": "x" * 40 + "yes", "rejected": "x" * 40 + "no"}
    early = {"prompt": "early", "chosen": "yes" + "x" * 40, "rejected": "no"}
    keys = {"data": {"overlong": "truncate"}, "training": {"max_length": 40, "max_steps": 1}, "lora": None}
    result = run(preference_recipe(tmp_path, rows=[late, early], evaluation={"dataset": "train.jsonl"}, **keys))
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["eval_rows"] == 1
    assert result["equal_pairs"] == 2 and "line 1:" in events(tmp_path / "run", "equal_pair")[0]["message"]


def test_an_answer_of_several_turns_trains_the_assistants_turns_and_no_result(tmp_path):
    def answer(word):
        return [
            {"role": role, "content": text}
            for role, text in [("assistant", word), ("user", "so?"), ("assistant", "ok")]
        ]

    rows = [{"prompt": "go", "chosen": answer("left"), "rejected": answer("right")}]
    ours = stepper(preference_recipe(tmp_path, rows=rows)).objective
    decode = ours.rows.renderer.text
    texts = [[decode([ids[n] for n in trained]) for ids, trained in answer] for answer in ours.answers(0, 0)]
    assert texts == [["left<|im_end|>ok<|im_end|>"], ["right<|im_end|>ok<|im_end|>"]]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "lora"), [("dpo", None), ("kto", {"r": 4})])
def test_sharded_weights_train_as_whole_ones_do(tmp_path, method, lora):
    """The last update has fewer rows than there are workers."""
    keys = {"method": method, "lora": lora, "evaluation": {"dataset": "train.jsonl"}}
    keys["training"] = {"max_steps": None, "global_batch_size": 3, "learning_rate": 1e-3}
    alone = run(preference_recipe(tmp_path, "alone", **keys))
    recipe = preference_recipe(tmp_path, runtime={"parallelism": "fsdp"}, **keys)
    ranks = [rank.wait() for rank in start_ranks(2, "train", recipe, "--json")]
    assert [rank.status for rank in ranks] == [0, 0], ranks[0].stderr
    assert ranks[0].json["metrics"] == pytest.approx(alone["metrics"], abs=1e-4)


def stop_the_reference(monkeypatch, after):
    """Each start gets SIGTERM once it has computed so many blocks. Gives a list of all those that were computed."""
    computed, compute = [], KeptReference._computed

    def counting(self, part, rows):
        self.blocks = getattr(self, "blocks", 0) + 1
        if self.blocks > after:
            signal.raise_signal(signal.SIGTERM)
        computed.append((part, *rows))
        return compute(self, part, rows)

    monkeypatch.setattr(KeptReference, "_computed", counting)
    return computed


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_jobs_shorter_than_the_reference_pass_get_through_it_with_the_same_bits(tmp_path, monkeypatch, method):
    keys = {"method": method, "lora": None, "rows": pairs(20), "evaluation": {"split": 0.2}}
    unbroken, folder = run(preference_recipe(tmp_path, "unbroken", **keys)), tmp_path / "run"
    with monkeypatch.context() as patch:
        computed, recipe = stop_the_reference(patch, after=2), preference_recipe(tmp_path, **keys)
        assert run(recipe)["status"] == "paused"
        (folder / ".draft").write_bytes((folder / ".draft").read_bytes()[:-20])
        assert run(recipe)["status"] == "paused"
        assert run(recipe)["weights_sha256"] == unbroken["weights_sha256"]
    assert (len(set(computed)), len(computed)) == (5, 6)
    assert (folder / "reference.jsonl").read_bytes() == (tmp_path / "unbroken/reference.jsonl").read_bytes()
    assert sealrun.verify(folder, replay=True)["ok"] and not (folder / ".draft").exists()


def test_a_draft_of_the_reference_is_not_used_by_a_start_that_would_round_otherwise(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop_the_reference(patch, after=2)
        assert run(preference_recipe(tmp_path, lora=None))["status"] == "paused"
    computed = stop_the_reference(monkeypatch, after=math.inf)
    run(preference_recipe(tmp_path, lora=None, runtime={"shares": 2}))
    assert len(computed) == len(read_lines(tmp_path / "run/reference.jsonl")) == 3


@pytest.mark.parametrize(("method", "cut"), [("dpo", "train"), ("kto", "train"), ("dpo", "test")])
def test_rows_of_which_a_cut_leaves_only_equal_pairs_are_refused_before_any_update(tmp_path, method, cut):
    late = [{"prompt": "late", "chosen": "x" * 40 + "yes", "rejected": "x" * 40 + "no"}]
    rows = {"train": pairs(4), "test": pairs(4, 10), cut: late}
    write_rows(tmp_path / "test.jsonl", rows["test"])
    keys = {"data": {"overlong": "truncate"}, "training": {"max_length": 40}, "evaluation": {"dataset": "test.jsonl"}}
    with pytest.raises(InputError, match=rf"{cut}.jsonl, line 1: .* same tokens.*\nRaise training.max_length"):
        run(preference_recipe(tmp_path, method=method, rows=rows["train"], **keys))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_the_memory_of_a_pass_counts_both_answers_of_a_pair(tmp_path):
    def longest(rejected):
        rows = [{"prompt": "go", "chosen": "y" * 100, "rejected": rejected}, *pairs(3)]
        return stepper(preference_recipe(tmp_path, rows=rows)).objective.rows.demand.longest

    assert longest("n" * 91) - longest("n") == 90
