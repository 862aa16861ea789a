import json

import pytest
from support.learners import TOOLS, Learner

from sealrun.errors import InputError
from sealrun.learner.settings import Snapshot, read_settings, take_snapshot

AS_IN_THE_DOCS = """\
schema_version: 1
recipe: recipe.json
home: learners/assistant
scorer: tool_call
holdouts: {dev: 100, test: 200, fresh: 200}
trigger: {min_new_rows: 200, max_rounds: 20, monitor_hours: 24}
promotion: {alpha: 0.05, min_gain: 0.0, max_regression: 0.02}
"""


def test_a_recipe_with_tools_is_refused_since_the_judging_would_run_none(tmp_path):
    Learner(tmp_path, tools=TOOLS)
    recipe = json.loads((tmp_path / "recipe.json").read_text()) | {"method": "grpo", "tools": ["tools.py:look"]}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    (tmp_path / "learner.yaml").write_text(AS_IN_THE_DOCS)
    with pytest.raises(InputError, match="runs no tool"):
        take_snapshot(read_settings(tmp_path / "learner.yaml"))


def test_a_snapshot_reads_back_the_same_without_the_database(tmp_path):
    Learner(tmp_path, tools=TOOLS)
    (tmp_path / "learner.yaml").write_text(AS_IN_THE_DOCS)
    snapshot = take_snapshot(read_settings(tmp_path / "learner.yaml"))
    assert snapshot.settings.home == str(tmp_path / "learners" / "assistant") and snapshot.tools == TOOLS
    remote = take_snapshot(read_settings(tmp_path / "learner.yaml", ["database=postgresql://me:secret@db/mine"]))
    assert Snapshot.from_json(json.loads(json.dumps(remote.to_json()))) == snapshot


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trigger.min_new_row": 3}, 'Did you mean "min_new_rows"'),
        ({"scorer": "toolcall"}, 'Did you mean "tool_call"'),
        ({"promotion.alpha": 5}, "promotion.alpha is 5"),
        ({"holdouts.fresh": 4}, "won every row would still not pass"),
        ({"database": "mysql://here"}, "starts with postgresql://"),
        ({"strategies": ["all", "all"]}, "is there twice"),
        ({"strategies": []}, "none serves round 1"),
        ({"strategies": [{"kind": "all", "last_round": 2}]}, "none serves round 3"),
        ({"strategies": ["hard"]}, "mining.max_rows is 0"),
        ({"strategies": [{"kind": "all", "needs": {"teacher": 5}}]}, "Add the teacher section"),
        ({"search": {"dataset": ["a"]}}, "cannot be searched"),
        ({"search": {"training.learning_rate": [0.1, -1]}}, "do not fit the recipe"),
        ({"search": {"seed": list(range(65))}}, "The limit is 64"),
        ({"generator": {"function": "rows"}}, "file.py:function"),
        ({"teacher": {"url": "file:///etc", "model": "m"}}, "give an address"),
        ({"teacher": {"url": "http://localhost/v1", "model": "m"}}, "Add data.tools"),
        ({"holdouts.sanity": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"recipe": "absent.yaml"}, "is not a file"),
    ],
)
def test_a_faulty_learner_file_is_refused_before_anything_is_made(tmp_path, keys, message):
    learner = Learner(tmp_path, keys)
    with pytest.raises(InputError, match=message):
        learner.tick()
    assert not learner.home.exists()


def test_a_folder_that_holds_other_files_is_not_taken_as_a_home(tmp_path):
    with pytest.raises(InputError, match="holds other files"):
        Learner(tmp_path, {"home": "."}).tick()
    assert not (tmp_path / "records.sqlite").exists()


def test_a_learner_does_not_start_afresh_over_its_own_rounds(established):
    established.set({"database": "postgresql://me@127.0.0.1/other"})
    with pytest.raises(InputError, match="are in SQLite"):
        established.tick()
    established.set({"database": None})
    (established.home / "records.sqlite").unlink()
    with pytest.raises(InputError, match="their records are not in the database"):
        established.tick()
