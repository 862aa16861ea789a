"""RUN@STEP, RUN@best and RUN@last."""

import json
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from support.pretraining import pretrain_recipe
from support.processes import Command
from support.processes import sealrun as command
from support.recipes import grpo_recipe, sums, write_recipe, write_rows
from support.speech import write_speech_recipe
from support.sweeps import write_sweep
from support.tiny import save_tiny_model, tiny_tokenizer
from support.trainers import make_trainer

import sealrun
from sealrun.errors import InputError, SealrunError
from sealrun.integrations.engine import _TrlTraining
from sealrun.models.loading import HOST
from sealrun.operations import planning, steps, training
from sealrun.operations.saved_models import named_model, pin_saved
from sealrun.operations.starter import init
from sealrun.operations.steps import step_model
from sealrun.runs.chain import newest_seal
from sealrun.runs.interfaces import say_nothing
from sealrun.runs.seals import entries
from sealrun.storage import cache_folder, hash_file, read_json
from sealrun.sweeps.planning import prepare
from sealrun.training.stepper import Training
from sealrun.training.workers import Workers

EVERY = {"every_steps": 1, "keep": 2}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]


def train(recipe, **options):
    return training.train(planning.plan(recipe, ask_stores=True), **options)


def pin(name):
    return pin_saved(named_model(str(name), False))


def hashes(folder, without=()):
    return {name: hash_file(folder / name) for name in entries(folder) if name not in without}


def empty_cache():
    shutil.rmtree(cache_folder("models"))


def with_new_token(folder, **keys):
    model = folder / "base"
    save_tiny_model(model)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|x39|>"])
    tokenizer.save_pretrained(model)
    rows = [row | {"completion": "<|x39|>"} for row in sums(10)]
    return write_recipe(folder, model=str(model), rows=rows, **keys)


KINDS = {
    "lora": write_recipe,
    "whole in bf16": lambda folder: write_recipe(folder, lora=None, training={"bf16": True}),
    "tools": lambda folder: write_recipe(folder, rows=[row | {"tools": TOOLS} for row in sums(10)]),
    "new tokens": with_new_token,
    "grpo": grpo_recipe,
    "trl": lambda folder: write_recipe(folder, runtime={"engine": "trl"}),
    "trl, whole": lambda folder: write_recipe(folder, lora=None, runtime={"engine": "trl"}),
    "decentralized": lambda folder: pretrain_recipe(folder, decentralized={"num_models": 4}),
    "speech": write_speech_recipe,
    "speech with lora": lambda folder: write_speech_recipe(folder, lora={"r": 4}),
    "fsdp": lambda folder: write_recipe(folder, lora=None, runtime={"parallelism": "fsdp"}),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A whole model's run, paused after step 3 of 8. It keeps steps 2 and 3."""
    folder = tmp_path_factory.mktemp("paused")
    write_rows(folder / "dev.jsonl", sums(4, 20))
    keys = {"lora": None, "evaluation": {"dataset": "dev.jsonl", "every_steps": 2}, "checkpoint": EVERY}
    train(write_recipe(folder, training={"max_steps": 8}, **keys), pause_after=3)
    return folder


@pytest.fixture
def run(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "work") / "run"


@pytest.mark.parametrize("kind", [pytest.param(k, marks=pytest.mark.slow) if k == "fsdp" else k for k in KINDS])
def test_a_checkpoint_gives_the_files_that_the_run_exports_without_its_rows(tmp_path, kind):
    result, run = train(KINDS[kind](tmp_path), workers=2 if kind == "fsdp" else None), tmp_path / "run"
    (tmp_path / "train.jsonl").unlink()
    before, model = hashes(run), step_model(f"{run}@last", apart=True)
    with_paths = ("sealrun.json", "speech.json")
    assert hashes(model.folder, with_paths) == hashes(run / "model", with_paths)
    origin, exported = (read_json(folder / "sealrun.json") for folder in (model.folder, run / "model"))
    assert (origin["weights_sha256"], origin["step"]) == (result["weights_sha256"], 4)
    assert origin["prompts"] == exported["prompts"]
    assert origin["fingerprint"]["logprobs"] == pytest.approx(exported["fingerprint"]["logprobs"], abs=1e-4)
    assert step_model(f"{run}@last").folder == run / "model" and hashes(run) == before


def test_a_paused_runs_best_step_is_evaluated_to_the_loss_that_it_logged(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    best = read_json(run / "result.json")["best"]
    assert [pin(f"run@{choice}").origin.step for choice in ("best", "last", "2")] == [best["step"], 3, 2]
    assert sealrun.evaluate("run@best", "dev.jsonl")["loss"] == pytest.approx(best["metrics"]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run", r"not finished(.|\n)*run@last"),
        ("run/checkpoints/step-00000002", r"Give \S*run@2 instead"),
        ("run/checkpoints", r"Give \S*run@last instead"),
        ("run@1", "step 1 is not kept. The steps that it keeps: 2, 3"),
        ("run@bset", "names no checkpoint. The steps that it keeps: 2, 3"),
        ("rnu@best", "rnu is not a run"),
    ],
)
def test_what_is_no_model_is_refused_with_the_form_that_works(run, name, message):
    with pytest.raises(InputError, match=message):
        pin(run.parent / name)


def test_a_real_name_with_an_at_sign_is_itself_and_a_hub_name_keeps_its_revision(run):
    save_tiny_model(run.with_name("run@2"))
    assert pin(run.with_name("run@2")).origin is None
    assert pin(f"{run.rename(run.with_name('a@b'))}@3").origin.step == 3
    assert named_model("org/name@123", False).revision == "123"


def test_a_changed_checkpoint_is_refused_although_its_model_is_cached(run):
    pin(f"{run}@2")
    file = run / "checkpoints/step-00000002/state-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(SealrunError, match=r"no longer matches its seal:\n.*state-00000"):
        pin(f"{run}@2")


def test_the_last_step_is_looked_up_again_if_the_run_prunes_it_meanwhile(run, monkeypatch):
    empty_cache()
    write = steps._write

    def after_more_training(*arguments):
        monkeypatch.setattr(steps, "_write", write)
        train(run.with_suffix(".json"), pause_after=5)
        return write(*arguments)

    monkeypatch.setattr(steps, "_write", after_more_training)
    assert pin(f"{run}@last").origin.step == 5


def test_a_child_keeps_its_start_when_the_best_moves_and_the_step_and_the_cache_are_gone(run):
    recipe = write_recipe(run.parent, "child", model="run@best")
    planned = sealrun.plan(recipe)
    assert planned["lineage"][0]["step"] == 2 and not list(run.parent.glob("run@*"))
    train(recipe, pause_after=2)
    assert train(run.with_suffix(".json"))["best"]["step"] > 2 and not (run / "checkpoints/step-00000002").exists()
    empty_cache()
    assert sealrun.plan(recipe)["plan_id"] == planned["plan_id"]

    shutil.rmtree(run)
    moved = run.parent.rename(run.parent.with_name("elsewhere"))
    assert train(moved / "child.json")["plan_id"] == planned["plan_id"]
    [start] = moved.glob("run@2-*")
    assert pin(moved / "child").weights.name == str(start) and pin(moved / "child").lineage[0].step == 2


def test_a_lost_start_is_made_again_from_its_step_and_never_from_another(run):
    recipe = write_recipe(run.parent, "child", model="run@last")
    plan_id = train(recipe, pause_after=1)["plan_id"]
    [start] = run.parent.glob("run@3-*")
    train(run.with_suffix(".json"), pause_after=4)
    shutil.rmtree(start)
    empty_cache()
    assert train(recipe, pause_after=2)["plan_id"] == plan_id
    shutil.rmtree(start)
    train(run.with_suffix(".json"))
    for path in (recipe, run.with_name("child")):
        with pytest.raises(InputError, match=r"starts from step 3 .*\n.*not kept.*\nPut that folder back"):
            train(path)


def test_a_saved_plan_trains_an_adapter_that_does_not_need_the_cache(run):
    saved = run.with_name("saved.json")
    planning.plan(write_recipe(run.parent, "child", model="run@3")).save(saved)
    empty_cache()
    train(saved)
    base = json.loads((run.parent / "child/model/adapter_config.json").read_text())["base_model_name_or_path"]
    assert Path(base).parent == run.parent and (Path(base) / "model.safetensors").exists()


@pytest.mark.parametrize("keep", [0, 2])
def test_a_child_of_a_finished_runs_last_step_does_not_need_that_run(tmp_path, keep):
    parent = train(write_recipe(tmp_path, checkpoint={"keep": keep}))
    train(recipe := write_recipe(tmp_path, "child", model="run@last"), pause_after=1)
    shutil.rmtree(tmp_path / "run")
    empty_cache()
    assert train(recipe)["status"] == "completed"
    [ancestor] = pin(tmp_path / "child").origin.lineage
    assert (ancestor.step, ancestor.weights_sha256) == (4, parent["weights_sha256"])


def test_a_step_from_before_an_extension_is_the_model_that_it_was(tmp_path):
    first = train(write_recipe(tmp_path, checkpoint={"keep": 9}))
    command("train", write_recipe(tmp_path, checkpoint={"keep": 9}, training={"max_steps": 6}), "--extend")
    origin = pin(tmp_path / "run@4").origin
    assert (origin.plan_id, origin.weights_sha256) == (first["plan_id"], first["weights_sha256"])


def test_a_speech_checkpoint_speaks_and_a_recipe_is_written_for_a_step(run, tmp_path):
    train(write_speech_recipe(tmp_path), pause_after=2)
    command("speak", "run@2", "hello", "--out", "said.wav", "--max-seconds", "0.3", cwd=tmp_path)
    assert (tmp_path / "said.wav").stat().st_size > 44
    made = init(f"{run}@best", run.with_name("train.jsonl"), run.with_name("next.yaml"))
    assert sealrun.plan(made["recipe"])["lineage"][0]["step"] == 2


def test_a_trainers_checkpoint_is_used_as_it_is_and_refused_as_a_start(tmp_path):
    trainer = make_trainer(tmp_path / "own", max_steps=3)
    trainer.processing_class = tiny_tokenizer()
    sealrun.SealCallback(trainer)
    trainer.train()
    assert pin(tmp_path / "own@2").folder == tmp_path / "own/_sealed/checkpoints/step-00000002"
    assert sealrun.evaluate(tmp_path / "own@2", write_rows(tmp_path / "dev.jsonl", sums(2)))["loss"] > 0
    with pytest.raises(InputError, match=r"Copy \S*step-00000002 to a folder of its own"):
        sealrun.plan(write_recipe(tmp_path, model="own@2"))


@pytest.mark.slow
def test_the_last_step_of_a_run_that_is_training_and_pruning_is_one_of_its_models(tmp_path):
    keys = {"training": {"max_steps": 10_000, "lr_scheduler_type": "constant"}}
    running = Command("train", write_recipe(tmp_path, checkpoint={"every_steps": 5, "keep": 1}, **keys))
    try:
        running.wait_until(lambda: any(tmp_path.glob("run/seals/step-*")))
        found = [pin(tmp_path / "run@last").origin for _ in range(5)]
        assert running.status is None
    finally:
        running.send(signal.SIGKILL)
    train(write_recipe(tmp_path, "again", **keys), pause_after=found[-1].step)
    assert found[-1].weights_sha256 == pin(tmp_path / "again@last").origin.weights_sha256


def test_all_runs_of_a_sweep_start_from_one_step_although_the_last_moves_while_they_are_planned(run, monkeypatch):
    def then_more_training(*arguments, **options):
        planned = planning.plan_recipe(*arguments, **options)
        train(run.with_suffix(".json"))
        return planned

    monkeypatch.setattr("sealrun.sweeps.planning.plan_recipe", then_more_training)
    sweep = prepare(write_sweep(run.parent, recipe={"model": "run@last"}, grid={"lora.r": [2, 4]}, seeds=[1]))
    assert [sweep.plan(cell).lineage[0].step for cell in sweep.cells] == [3, 3]
    assert command("sweep", "run", sweep.root, "--json").json["groups"]


def test_naming_another_step_is_another_plan(run):
    train(write_recipe(run.parent, "child", model="run@2"), pause_after=1)
    with pytest.raises(InputError, match="another plan"):
        train(write_recipe(run.parent, "child", model="run@3"))


@pytest.mark.parametrize("name", ["sft", "trl", "fsdp", "grpo", "ladder", "gossip", "speech"])
def test_a_checkpoint_of_the_first_release_gives_the_weights_that_a_resume_loads(tmp_path, name):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    run = tmp_path / "stores" / name / "run"
    kind = _TrlTraining if name == "trl" else Training
    resumed = kind(planning.plan(run), Workers(HOST), newest_seal(run).run.choices, say_nothing)
    resumed.load(run / "checkpoints/step-00000002")
    origin = pin(f"{run}@last").origin
    assert (origin.step, origin.weights_sha256) == (2, resumed.finish(None, None)["weights_sha256"])
