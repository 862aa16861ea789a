"""Makes an archive of small stores in today's formats, for tests/fixtures: python -m support.stores OUT.tar.xz

Each run is paused halfway, and expected.json has what an unbroken one gave.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import sealrun
from sealrun.operations import planning, training
from support.learners import Learner, sides
from support.processes import sealrun as command
from support.recipes import grpo_recipe, sums, training_lines, write_recipe, write_rows
from support.speech import BOOKS, tiny_codec, write_speech_recipe
from support.tiny import save_tiny_model, tiny_config

_SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_MODEL = "../model"


def _recipes(root):
    """The recipe of each run, and its workers."""

    def folder(name):
        (root / name).mkdir()
        return root / name

    held_out = {"split": 0.2, "every_steps": 1}
    yield write_recipe(folder("sft"), model=_MODEL, evaluation=held_out), 1
    yield write_recipe(folder("trl"), model=_MODEL, runtime={"engine": "trl"}), 1
    yield write_recipe(folder("fsdp"), model=_MODEL, lora=None, runtime={"parallelism": "fsdp"}), 2
    yield grpo_recipe(folder("grpo"), model=_MODEL, training={"beta": 0.1}), 1
    stages = [{"name": f"s{n}", "dataset": f"{n}.jsonl", "max_steps": 1 + n * 2} for n in range(2)]
    for n in range(2):
        write_rows(root / f"ladder/{n}.jsonl", sums(7, 10 * n))
    yield write_recipe(root / "ladder", model=_MODEL, dataset=None, stages=stages, training={"max_steps": None}), 1
    pretraining = {
        "method": "pretrain",
        "rows": [{"text": f"{n} and {n} make {2 * n}."} for n in range(20)],
        "model": {"config": tiny_config(**_SHAPE), "tokenizer": _MODEL},
        "training": {"max_length": 16},
    }
    yield write_recipe(folder("pretrain"), lora=None, evaluation=held_out, **pretraining), 1
    yield write_recipe(folder("gossip"), lora=None, decentralized={"num_models": 2}, **pretraining), 1
    shutil.copytree(tiny_codec(), root / "codec")
    speech = {"codec": {"name": "../codec", "codebooks": BOOKS}}
    yield write_speech_recipe(folder("speech"), model=_MODEL, speech=speech), 1


def make(root):
    save_tiny_model(root / "model", **_SHAPE)
    expected = {}
    for recipe, workers in _recipes(root):
        run = recipe.with_name("run")
        result = sealrun.train(recipe, workers=workers)
        losses = [line["loss"] for line in training_lines(run)]
        expected[run.parent.name] = {"plan_id": result["plan_id"], "losses": losses}
        if run.parent.name in ("sft", "pretrain"):
            run.rename(run.with_name("finished"))
            planning.plan(recipe).save(run.with_name("saved-plan.json"))
        else:
            shutil.rmtree(run)
        training.train(planning.plan(recipe), workers=workers, pause_after=2)

    sweep = {"recipe": "sft/run.json", "output_dir": "sweep", "grid": {"lora.r": [1, 2]}, "seeds": [1, 2]}
    (root / "sweep.json").write_text(json.dumps(sweep | {"set": {"checkpoint.keep": 0}}))
    groups = command("sweep", "run", root / "sweep.json", "--json").json["groups"]

    (root / "learner").mkdir()
    strategies = [{"kind": "all", "last_round": 1}, {"kind": "replay", "first_round": 2, "replay_ratio": 0}]
    learner = Learner(root / "learner", {"strategies": strategies}, model=_MODEL, training={"max_steps": 80})
    learner.run("baseline")
    assert learner.run("training")["promoted"]
    learner.add(sides(60, 200, wrong=True))
    learner.run("training", max_steps=2)
    shutil.rmtree(learner.home / "cache")
    (root / "expected.json").write_text(json.dumps({"runs": expected, "groups": groups}, indent=2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "x:xz") as archive:
        os.environ.update(SEALRUN_CACHE=f"{scratch}/cache", PYTHONDONTWRITEBYTECODE="1")
        make(Path(scratch, "stores").resolve())
        archive.add(Path(scratch, "stores"), "stores")
