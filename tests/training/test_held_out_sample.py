"""evaluation.sample_rows: a sample along the way, and all the held-out rows for the final model."""

import pytest
from support.in_process import command
from support.pretraining import pretrain_recipe, run
from support.recipes import grpo_recipe, read_lines, sums, write_recipe, write_rows
from support.speech import coded_rows, write_speech_recipe

from sealrun.errors import InputError
from sealrun.operations import planning
from sealrun.training.objectives.sft import Sft

HELD_OUT = {
    write_recipe: sums(5, start=30),
    grpo_recipe: [{"prompt": "ask" * (n + 1), "number": n} for n in range(5)],
    pretrain_recipe: [{"text": f"{n} and {n} make {2 * n}."} for n in range(5)],
    write_speech_recipe: coded_rows(5, start=20),
}


def recipe(folder, name, write=write_recipe, steps=3, **evaluation):
    write_rows(folder / "held.jsonl", HELD_OUT[write])
    training = {"max_steps": steps, "lr_scheduler_type": "constant"}
    return write(folder, name, training=training, evaluation={"dataset": "held.jsonl", "every_steps": 2} | evaluation)


def evaluations(folder):
    return [line for line in read_lines(folder / "metrics.jsonl") if "eval_rows" in line]


@pytest.mark.parametrize("write", HELD_OUT)
def test_the_sample_is_measured_along_the_way_and_all_rows_at_the_end(tmp_path, write):
    both = run(recipe(tmp_path, "both", write, sample_rows=2))
    few, whole = run(recipe(tmp_path, "few", write, max_rows=2)), run(recipe(tmp_path, "whole", write))
    assert [(line["step"], line["eval_rows"]) for line in evaluations(tmp_path / "both")] == [(2, 2), (3, 2)]
    assert evaluations(tmp_path / "both") == evaluations(tmp_path / "few")
    assert (both["best"], both["sample_metrics"]) == (few["best"], few["metrics"])
    assert both["metrics"] == whole["metrics"] and both["metrics"]["eval_rows"] == 5
    assert both["weights_sha256"] == whole["weights_sha256"]


def test_the_best_is_chosen_on_the_sample_and_measured_on_all_rows_also_after_extending(tmp_path, monkeypatch):
    at_two = run(recipe(tmp_path, "short", steps=2))
    evaluate = Sft.evaluate

    def worse_and_worse(self):
        """And higher on the sample than on all rows, so that comparing the two would pick the last step."""
        return evaluate(self) | ({"eval_loss": 100.0 + self.setting.step} if self.setting.on_sample else {})

    monkeypatch.setattr(Sft, "evaluate", worse_and_worse)
    keys = {"sample_rows": 2, "final_model": "best", "patience": 3}
    first = run(recipe(tmp_path, "run", steps=4, **keys))
    longer = command("train", recipe(tmp_path, "run", steps=20, **keys), "--extend", "--json").json
    assert (first["steps"], longer["steps"], longer["reason"]) == (4, 8, "patience")
    for result in (first, longer):
        assert (result["model_step"], result["sample_metrics"]["eval_loss"]) == (2, 102)
        assert result["metrics"] == at_two["metrics"]


def test_a_run_that_dies_in_its_last_evaluation_makes_it_when_started_again(tmp_path, monkeypatch):
    evaluate, keys = Sft.evaluate, {"sample_rows": 2, "scorer": "exact", "max_new_tokens": 2}
    with monkeypatch.context() as patch, pytest.raises(Exception, match="division"):
        patch.setattr(Sft, "evaluate", lambda self: evaluate(self) if self.setting.on_sample else 1 / 0)
        run(recipe(tmp_path, "run", **keys))
    assert run(recipe(tmp_path, "run", **keys))["metrics"] == run(recipe(tmp_path, "unbroken", **keys))["metrics"]


def test_a_sample_without_evaluations_along_the_way_is_refused(tmp_path):
    with pytest.raises(InputError, match="Add every_steps"):
        planning.plan(recipe(tmp_path, "run", sample_rows=2, every_steps=None))
