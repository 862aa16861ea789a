import fcntl
import json
import signal
import threading
from itertools import groupby

import pytest
from support.agents import TOOLS, agent_recipe, table_recipe
from support.processes import Command
from support.recipes import grpo_recipe, read_lines, training_lines, write_recipe
from support.steppers import events

import sealrun
from sealrun.operations import planning, training
from sealrun.plans.origin import ORIGIN_FILE

LOGS = ("metrics.jsonl", "rollouts.jsonl", "eval_episodes.jsonl")


def run(recipe, **options):
    return training.train(planning.plan(recipe), **options)


def groups_of(lines):
    return [list(group) for _, group in groupby(lines, lambda n: (n["step"], n["row"], n.get("attempt")))]


def test_a_restart_at_every_step_gives_the_same_weights_and_episodes_and_a_replay_runs_no_tool(tmp_path):
    keys = {"lora": {"r": 4, "dropout": 0.2}}
    unbroken = run(table_recipe(tmp_path, "unbroken", **keys))
    recipe, folder = table_recipe(tmp_path, runtime={"max_concurrent_tools": 1}, **keys), tmp_path / "run"
    for step in (1, 2):
        assert run(recipe, pause_after=step)["steps"] == step
    assert run(recipe)["weights_sha256"] == unbroken["weights_sha256"] != unbroken["initial_weights_sha256"]
    assert all((folder / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes() for name in LOGS)

    groups = groups_of(read_lines(folder / "rollouts.jsonl"))
    seeds = [{(line["episode"]["seed"], line["episode"]["observation"]) for line in group} for group in groups]
    assert all(len(own) == 1 for own in seeds) and len(set.union(*seeds)) == len(groups)
    held_out = read_lines(folder / "eval_episodes.jsonl")
    assert len(held_out) == 9 and len({(line["row"], line["episode"]["seed"]) for line in held_out}) == 3
    assert any(line["episode"]["turns"][0]["result_tokens"] for line in held_out)

    (tmp_path / "ran").unlink()
    for first in (0, 1):
        assert sealrun.verify(folder, replay=True, from_step=first)["replay"]["problems"] == []
    assert not (tmp_path / "ran").exists()


def test_a_replay_repeats_a_run_whose_tool_never_answers_alike_and_finds_an_edited_result(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADED", "1")
    run(agent_recipe(tmp_path, training={"max_steps": 2}, evaluation={"dataset": "dev.jsonl", "every_steps": 1}))
    (tmp_path / "ran").unlink()
    folder = tmp_path / "run"
    assert sealrun.verify(folder, replay=True)["ok"] and not (tmp_path / "ran").exists()
    (told,) = events(folder, "tool_failed")
    assert "empty range" in told["message"] and sum(line["tool_failures/raised"] for line in training_lines(folder))
    (log := folder / "rollouts.jsonl").write_text(log.read_text().replace('"result": "', '"result": "1', 1))
    assert [problem["path"] for problem in sealrun.verify(folder)["problems"]] == ["rollouts.jsonl"]


def test_an_evaluations_own_scorer_leaves_an_episode_the_tokens_that_it_has_in_training(tmp_path):
    (tmp_path / "long.py").write_text("def roll(sides: int): return 'x' * 260")
    evaluation = {"dataset": "dev.jsonl", "scorer": "dice.py:reward"}
    steps = {"max_steps": 1, "max_completion_length": 700, "learning_rate": 1e-6}
    run(agent_recipe(tmp_path, tools=["long.py:roll"], training=steps, evaluation=evaluation))
    assert all(n["episode"]["turns"][0]["result_tokens"] > 256 for n in read_lines(tmp_path / "run" / LOGS[2]))


def test_the_model_and_each_checkpoint_keep_the_schemas_without_the_tools_file(tmp_path):
    run(agent_recipe(tmp_path, training={"max_steps": 2}, checkpoint={"every_steps": 1}))
    (tmp_path / "dice.py").unlink()
    (tool,) = json.loads((tmp_path / "run/model" / ORIGIN_FILE).read_text())["prompts"]["tools"]
    assert tool["function"]["parameters"]["properties"] == {"sides": {"type": "integer", "description": "How many."}}
    for model in ("run", "run@1"):
        found = sealrun.evaluate(f"{tmp_path}/{model}", [{"prompt": "play 0", "solution": 1}], scorer="exact")
        assert found["results"][0]["prompt_tokens"] > 150


def test_the_tools_source_is_in_the_id_and_planning_does_not_run_it(tmp_path):
    def plan_id(code):
        return planning.plan(agent_recipe(tmp_path, code=code, rewards=["other.py:reward"])).plan_id

    (tmp_path / "other.py").write_text(TOOLS)
    assert plan_id(TOOLS) == plan_id(TOOLS) != plan_id(TOOLS + "raise SystemExit")
    plan = planning.plan(tmp_path / "run.json")
    (tmp_path / "dice.py").write_text(TOOLS)
    with pytest.raises(sealrun.InputError, match=r"dice\.py:roll changed after planning"):
        training.train(plan)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tools": ["roll"]}, "Write it as file.py:function"),
        ({"tools": ["dice.py:rol"]}, 'Did you mean "roll"'),
        ({"tools": ["dice.py:roll"] * 2}, 'two have the name "roll"'),
        ({"data": {"tools": "tools.json"}}, "Remove data.tools"),
        ({"tools": None}, "max_tool_calling_iterations has no effect"),
        ({"environment": "idle.py:Idle", "rewards": None}, "Nothing gives a reward"),
    ],
)
def test_a_recipe_whose_tools_cannot_work_is_refused(tmp_path, keys, words):
    (tmp_path / "idle.py").write_text("class Idle:\n    def reset(self): pass")
    with pytest.raises(sealrun.InputError, match=words):
        run(agent_recipe(tmp_path, **keys))
    with pytest.raises(sealrun.InputError, match="tools belongs to method grpo"):
        planning.plan(write_recipe(tmp_path, tools=["dice.py:roll"]))


def test_only_groups_with_no_signal_are_drawn_again_and_only_so_often(tmp_path):
    reward = "[0.0, float(sum(ids)), float(ids[0] % 9 == 0)][n % 3]"
    run(grpo_recipe(tmp_path, reward=reward, training={"max_steps": 1, "global_batch_size": 24, "max_resamples": 3}))
    (line,), groups = training_lines(tmp_path / "run"), groups_of(read_lines(tmp_path / "run/rollouts.jsonl"))
    for row in range(6):
        *earlier, kept = own = [group for group in groups if group[0]["row"] == row]
        assert len(own) == [4, 1, len(own)][row % 3] == len({str([n["completion_ids"] for n in g]) for g in own})
        assert all(each["discarded"] and not each["reward"] for group in earlier for each in group)
        assert "discarded" not in kept[0] and (len(own) == 4 or any(each["advantage"] for each in kept))
    assert line["resampled_groups"] == len(groups) - 6 > 6 and line["no_signal_share"] == pytest.approx(1 / 3)
    assert line["reward"] == pytest.approx(sum(each["reward"] for group in groups[:6] for each in group) / 24)


def test_a_run_samples_and_trains_within_its_cutoff(tmp_path):
    keys = {"reward": "sum(ids) % 7", "training": {"max_steps": 1, "top_k": 2, "num_generations": 8, "beta": 0.1}}
    run(grpo_recipe(tmp_path, lora=None, **keys))
    (line,), rollouts = training_lines(tmp_path / "run"), read_lines(tmp_path / "run/rollouts.jsonl")
    assert len({each["completion_ids"][0] for each in rollouts}) == 2 and line["kl"] < 1e-9 < line["grad_norm"]


SCRIPT = {"program": "support.agents:as_script"}
HANGING = """
import concurrent.futures, pathlib, threading

def roll(sides: int):
    pathlib.Path(__file__).with_name("hangs").touch()
    concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait).result()

def reward(completion_ids):
    return list(map(len, completion_ids))
"""


def test_a_hung_tool_blocks_neither_a_stop_nor_the_exit(tmp_path):
    keys = {"training": {"tool_timeout_seconds": 3600}, "runtime": {"max_stop_seconds": 0.2}}
    stopped = Command("train", agent_recipe(tmp_path, code=HANGING, **keys), "--json", **SCRIPT)
    stopped.wait_until((tmp_path / "hangs").exists).send(signal.SIGTERM)
    assert (stopped.wait(60).status, stopped.json["reason"]) == (75, "SIGTERM")
    steps = {"tool_timeout_seconds": 0.1, "max_steps": 1}
    ended = Command("train", agent_recipe(tmp_path, "ended", HANGING, training=steps), "--json", **SCRIPT).wait(60)
    assert ended.status == 0 and training_lines(tmp_path / "ended")[0]["tool_failures/timed_out"] > 0


FRAGILE = TOOLS.replace("self.total += self", "sides or os._exit(1)\n        self.total += self")


def test_a_run_outlives_its_tools_process_and_trains_on_no_environment_that_strayed(tmp_path):
    code = FRAGILE.replace("self.draws.randrange(100)", "os.urandom(4).hex() if number % 2 else 0")
    keys = {"training": {"max_steps": 1, "global_batch_size": 10, "max_resamples": 0}}
    run(table_recipe(tmp_path, code=code, **keys))
    lines, (metrics,) = read_lines(tmp_path / "run/rollouts.jsonl"), training_lines(tmp_path / "run")
    assert all((n["reward"] is None) == ("strayed" in n["episode"]) == bool(n["row"] % 2) for n in lines)
    assert metrics["tool_failures/raised"] and metrics["tools/strayed_share"] == metrics["unscored_share"] == 0.4
    assert any("were rebuilt" in told["message"] for told in events(tmp_path / "run", "tool_failed"))
    assert sealrun.verify(tmp_path / "run", replay=True)["ok"]


JAMMING = """
import fcntl, pathlib

def roll(sides: int):
    with pathlib.Path(__file__).with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        pathlib.Path(__file__).with_name("jams").touch()
        return 9 ** 9 ** (sides + 9)

def reward(completion_ids):
    return list(map(len, completion_ids))
"""


def test_a_jammed_tool_ends_with_a_run_that_is_killed(tmp_path):
    killed = Command("train", agent_recipe(tmp_path, code=JAMMING), **SCRIPT)
    killed.wait_until((tmp_path / "jams").exists).send(signal.SIGKILL)
    killed.wait(60)
    with (tmp_path / "lock").open() as lock:
        (waiting := threading.Thread(target=fcntl.flock, args=[lock, fcntl.LOCK_EX], daemon=True)).start()
        waiting.join(60)
        assert not waiting.is_alive()
