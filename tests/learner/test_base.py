import json
import shutil

from support.learners import Learner

from sealrun.operations import planning, training


def test_a_base_that_is_a_checkpoint_stays_the_same_when_its_run_is_gone(tmp_path):
    (tmp_path / "first").mkdir()
    recipe = (
        Learner(tmp_path / "first", training={"max_steps": 2}, checkpoint={"every_steps": 1}).folder / "recipe.json"
    )
    training.train(planning.plan(recipe), pause_after=1)
    learner = Learner(tmp_path, model="first/recipe@last", training={"max_steps": 1})
    learner.run("baseline")
    shutil.rmtree(tmp_path / "first")
    learner.run("training")
    run = learner.home / learner.receipts()["train-all"]["outputs"]["run"]
    assert json.loads((run / "plan.json").read_text())["lineage"][0]["step"] == 1
