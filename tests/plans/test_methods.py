"""A method is a spec, an objective and a line in a table."""

import ast

import pytest

from sealrun.plans.environment import PACKAGE
from sealrun.plans.methods.chat import Sft
from sealrun.plans.methods.table import METHODS, spec_of
from sealrun.plans.plan import Details, read_plan

EXEMPT = "plans/methods/"


class Twice(Sft):
    trl_executor = None
    keys = Sft.keys | {"training.beta"}
    sequences_per_row = 2

    def details(self, model):
        return Details(margin=3)


@pytest.fixture
def twice(monkeypatch):
    monkeypatch.setitem(METHODS, "twice", f"{__name__}:Twice")


def branches(source):
    """The lines that compare a method with a name, or that look something up by the method."""

    def is_method(node):
        return "method" in (getattr(node, "attr", None), getattr(getattr(node, "slice", None), "value", None))

    def has_name(node):
        return any(isinstance(part, ast.Constant) and part.value in METHODS for part in ast.walk(node))

    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(left, _, others) if any(map(is_method, [left, *others])) and has_name(node):
                yield node.lineno
            case ast.Subscript(_, key) | ast.Match(key) if is_method(key):
                yield node.lineno


def test_nothing_outside_the_specs_asks_which_method_it_has():
    samples = ['r.method == "grpo"', 'r["method"] not in ("sft", 1)', "TABLE[r.method]", 'f"{r.method}"']
    assert list(branches("\n".join(samples))) == [1, 2, 3]
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    sources = {name: path.read_text() for name, path in files.items() if not name.startswith(EXEMPT)}
    assert [f"{name}:{line}" for name, source in sources.items() for line in branches(source)] == []


def test_a_line_in_the_table_is_enough_to_plan_a_method_and_read_its_plan(project, twice):
    planned = project.plan("method: twice\ntraining: {beta: 0.5, global_batch_size: 4, num_train_epochs: 1}")
    assert (planned.definition["method"], planned.rows_per_update, planned.total_updates) == ("twice", 2, 5)
    assert planned.definition["details"] == {"margin": 3}
    planned.save(project.folder / "plan.json")
    assert read_plan(project.folder / "plan.json") == planned


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("training: {beta: 0.5}", "training.beta belongs to method grpo, dpo, kto or twice, and method is sft."),
        ("method: twice\ntraining: {temperature: 2}", "training.temperature belongs to method grpo, and"),
        ("method: twice\nruntime: {engine: trl}", "cannot run method twice"),
        ("method: twise", "'speech' or 'twice'."),
        ("speech: {}", "speech belongs to method speech"),
        ("rewards: [number]", "rewards belongs to method grpo"),
        ("method: speech\ndata: {plain_text: true}", "belongs to method sft, grpo, dpo, kto, pretrain or twice"),
        ("method: grpo\nruntime: {parallelism: fsdp}", "fsdp serves method sft, dpo, kto, pretrain or twice"),
    ],
)
def test_refusals_follow_the_table(project, twice, more, words):
    assert words in project.refusal(more)


def test_the_defaults_of_another_methods_keys_may_be_spelled_out(project):
    assert project.plan("rewards: [exact]\ntraining: {beta: 0}").plan_id == project.plan().plan_id


@pytest.mark.parametrize(
    ("more", "goal"),
    [
        ("evaluation: {split: 0.2}", ("eval_loss", "min")),
        ("evaluation: {split: 0.2, scorer: exact}", ("eval_score", "max")),
        ("evaluation: {split: 0.2}\nmethod: grpo\ntraining: {global_batch_size: 2}", ("eval_score", "max")),
    ],
)
def test_the_goal_is_the_score_wherever_one_is_measured(project, more, goal):
    assert spec_of(project.plan(more).recipe).goal == goal
