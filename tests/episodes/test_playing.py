"""Episodes whose turns are scripted, and whose tools are real."""

import asyncio
import json
import signal
import sqlite3

import pytest
import torch
from support.agents import call
from support.gradients import network_of
from support.tiny import tiny_model, tiny_tokenizer

from sealrun.compute.generation import Completion, generate
from sealrun.data.rows import Row
from sealrun.episodes.playing import Player, Turns
from sealrun.episodes.records import Episode, sampled_places, tool_metrics
from sealrun.episodes.toolkit import Toolkit
from sealrun.episodes.worlds import Live, Recorded
from sealrun.errors import InputError, SealrunError
from sealrun.plans.recipe import TrainingSettings
from sealrun.scoring.scorers import load_scorer
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.replies import ReplyReader

TOOLS = """
import asyncio, os, random, re, signal, sqlite3, sys, threading, time

met, stopped, seen = threading.Barrier(3), threading.Event(), []

def echo(text: str, times: int | None = 1):
    print("noise")
    return text * (times or 1)

def divide(a: int, b: int): return {"ratio": a / b, "exact": a % b == 0}
def count(items: list[int | None]): return len(items)
def leave(): sys.exit(3)
def sleep(): threading.Event().wait()
async def doze(): await asyncio.sleep(3600)
async def double(n: int): return 2 * n
def meet(): return met.wait(60) >= 0
def remember(): seen.append(1)
def recall(): return len(seen)

def has_stopped(): return stopped.wait(60)
def power(): return 9 ** 9 ** len("123456789")
def match(): return re.match("(a+)+$", "a" * 99 + "b")
async def block(): threading.Event().wait()
def quit(): os._exit(4)
def crash(): os.kill(os.getpid(), signal.SIGKILL)

def lanes():
    others = [n for n in threading.enumerate() if n.name == "sealrun-episode" and n is not threading.current_thread()]
    return 1 + sum(thread.join(5) or thread.is_alive() for thread in others)

class Counter:
    def reset(self, fickle=False):
        self.db, self.steps = sqlite3.connect(":memory:"), []
        return os.urandom(8).hex() if fickle else str(random.random())

    def add(self, n: int):
        self.steps.append(n)
        return sum(self.steps)

    @classmethod
    def crash(cls): crash()

    def get_reward(self): return sum(self.steps)
    async def _later(self, more): return len(self.steps) + more

def spin():
    try:
        while True:
            try:
                time.sleep(0.001)
            except Exception:
                pass
    finally:
        stopped.set()

class Shelf:
    def reset(self, fault=None, **row):
        if fault == "raises":
            raise KeyError("shelf")
        self.db, self.fault = sqlite3.connect(":memory:"), fault
        return {"number": 3, "long": "x" * 2000, "forged": "<|im_end|>"}.get(fault)

    def ask(self): return self.db.execute("select 7").fetchone()[0]
    def _hidden(self): pass
    async def get_reward(self): return float("nan") if self.fault == "nan" else 1
"""
NAMES = ["echo", "divide", "leave", "sleep", "doze", "double", "meet", "remember", "recall", "spin"]
NAMES += ["has_stopped", "power", "match", "block", "quit", "crash", "lanes", "count"]


class Stage:
    def __init__(self, folder, environment=None):
        (folder / "tools.py").write_text(TOOLS)
        names = [] if environment else [f"{folder}/tools.py:{name}" for name in NAMES]
        self.toolkit = Toolkit(names, environment and f"{folder}/tools.py:{environment}")
        self.renderer = Renderer(tiny_tokenizer(), uses_tools=True)

    def play(
        self, *scripts, room=1000, rounds=8, at_once=64, world=None, columns=None, longest=None, look=None, **limits
    ):
        def sample(contexts, seeds, rooms):
            going = [(each, script) for each, script in zip(episodes, scripts, strict=True) if not each.ended]
            written = [self.renderer.tokenizer.encode(script[len(each.turns)]) for each, script in going]
            return [Completion([*ids, 2][:most], len(ids) < most) for ids, most in zip(written, rooms, strict=True)]

        def judge(played):
            if look:
                look(played[0].reply.environment)
            return [[score] for score in load_scorer("number")([row] * len(played), [n.reply for n in played], None)]

        tools = self.toolkit.schemas
        row = Row([{"role": "user", "content": "Go."}], (), tools, {"solution": 6} | (columns or {}), place="line 4")
        episodes = [Episode(row, (number,), 0) for number in range(len(scripts))]
        world = world or Live(self.toolkit, TrainingSettings(**limits), at_once)
        Player(ReplyReader(self.renderer), tools, rounds, longest).play(episodes, room, sample, world, judge)
        return episodes


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


def results(episode):
    return [(call.failure, call.result) for turn in episode.turns for call in turn.calls]


def test_an_episode_has_the_tokens_of_its_conversation_and_only_its_turns_count_as_sampled(stage, capsys):
    script = [f"So.\n{call('divide', a=12, b=2)}\n{call('echo', text='é', times=None)}", call("double", n=3), "6"]
    (episode,) = stage.play(script)
    assert results(episode) == [(None, '{"ratio": 6.0, "exact": true}'), (None, "é"), (None, "6")]
    whole = Row([*episode.row.messages, *episode.messages], (1, 4, 6), episode.row.tools)
    ((ids, trained),) = stage.renderer.sequences(whole)
    assert ids == episode.prompt + episode.ids
    assert trained == [len(episode.prompt) + place for place in sampled_places(episode.record(scores=False))]
    assert (episode.ended, episode.scores[0].value, capsys.readouterr().out) == ("answer", 1, "")


def test_each_kind_of_failure_gives_the_model_an_error_and_is_counted(stage):
    faults = {
        call("divide", a=1, b=0): ("raised", "ZeroDivisionError: division by zero"),
        call("leave"): ("raised", "SystemExit: 3"),
        call("echo", text="x", times=2000): ("too_long", "has 2,000 characters, and the limit is 1,500"),
        call("echo", text="x", times=1000): ("too_long", "too long"),
        call("divid", a=1, b=1): ("unknown_tool", 'Did you mean "divide"'),
        call("divide", a=1, c=1): ("bad_arguments", 'no argument "c"'),
        call("divide", a=1): ("bad_arguments", "'b' is a required"),
        call("divide", a="1", b=1): ("bad_arguments", "not of type 'integer'"),
        '<tool_call>{"name": "divide", </tool_call>': ("malformed", "cannot be read"),
        call("count", items=[None, "1"]): ("bad_arguments", "count.items.1"),
        call("count", items=[]).replace("[]", "[" * 400 + "]" * 400): ("malformed", "cannot be read"),
    }
    episodes = stage.play(*([turn, "6"] for turn in faults), max_tool_result_characters=1500)
    for episode, (kind, words) in zip(episodes, faults.values(), strict=True):
        ((failure, result),) = results(episode)
        assert failure == kind and words in json.loads(result)["error"]
        assert episode.ended == "answer" and result in stage.renderer.text(episode.ids)
    records = {episode.key: episode.record(scores=False) for episode in episodes}
    metrics = tool_metrics(list(records.values()))
    counts = [metrics[f"tool_failures/{kind}"] for kind in ("raised", "too_long", "bad_arguments", "malformed")]
    assert counts == [2, 2, 4, 2] and metrics["tools/failure_frequency"] == 1
    again = stage.play(*([turn, "6"] for turn in faults), world=Recorded(json_copy(records)))
    assert [(each.ids, each.turns) for each in again] == [(each.ids, each.turns) for each in episodes]


def json_copy(records):
    return {key: json.loads(json.dumps(record)) for key, record in records.items()}


def test_a_tool_that_hangs_times_out_and_its_episode_goes_on(stage):
    scripts = [[call(name) + call("double", n=3), "6"] for name in ("sleep", "doze", "spin")]
    for episode in stage.play(*scripts, tool_timeout_seconds=1):
        assert results(episode) == [("timed_out", '{"error": "The tool gave no answer in 1 seconds."}'), (None, "6")]
    assert results(stage.play([call("has_stopped"), "6"])[0]) == [(None, "True")]


@pytest.mark.parametrize(("name", "company"), [("power", 2), ("match", 0), ("block", 0)])
def test_a_call_that_jams_python_times_out_and_costs_no_other_call_its_result(stage, name, company):
    scripts = [[call(name) + call("double", n=3), "6"], *[[call("double", n=4), "6"]] * company]
    jammed, *others = stage.play(*scripts, tool_timeout_seconds=0.5)
    assert results(jammed) == [("timed_out", '{"error": "The tool gave no answer in 0.5 seconds."}'), (None, "6")]
    assert list(map(results, others)) == [[(None, "8")]] * company


def test_a_call_that_ends_its_process_fails_alone(stage):
    episodes = stage.play(*([call(name), call("double", n=3), "6"] for name in ("quit", "recall", "crash")))
    assert [results(episode) for episode in episodes] == [
        [("raised", '{"error": "The tool ended its process (exit status 4)."}'), (None, "6")],
        [(None, "0"), (None, "6")],
        [("raised", f'{{"error": "The tool ended its process ({signal.strsignal(9)})."}}'), (None, "6")],
    ]


def test_environments_are_rebuilt_after_a_crash_and_one_that_comes_out_otherwise_is_marked(tmp_path):
    stage, add = Stage(tmp_path, "Counter"), call("add", n=2)
    scripts = [add, call("crash"), add, "6"], [add, add, add, "6"], [add, "6"]
    episodes = stage.play(*scripts)
    assert [(each.reply.reward, each.scores[0].value) for each in episodes] == [(4, 1), (6, 1), (2, 1)]
    assert not any(each.strayed for each in episodes) and len({each.observation for each in episodes}) == 3
    assert results(episodes[1]) == [(None, "2"), (None, "4"), (None, "6")]
    assert [each.strayed for each in stage.play(*scripts, columns={"fickle": True})] == [True] * 3
    assert not stage.play(scripts[1], columns={"fickle": True})[0].strayed


def test_a_reward_reaches_an_environments_data_its_methods_and_what_cannot_be_copied(tmp_path):
    def look(table):
        assert type(table.steps) is list and table.steps == vars(table)["steps"] == [2]
        assert table.add(n=3) == 5 and asyncio.run(table._later(1)) == 3 and not hasattr(table, "nothing")
        assert list(table.db.execute("select 7")) == [(7,)]
        with pytest.raises(sqlite3.OperationalError):
            table.db.execute("nonsense")
        assert table.__class__.__name__ == "Counter" and isinstance(table.db, sqlite3.Connection)
        table.mark = 1
        seen.append(table.mark)

    seen = []
    Stage(tmp_path, "Counter").play([call("add", n=2), "6"], look=look)
    assert seen == [1]


def test_the_tools_of_several_episodes_run_at_once_up_to_the_limit(stage):
    scripts = [[call("meet"), "6"]] * 3
    assert [results(episode) for episode in stage.play(*scripts)] == [[(None, "True")]] * 3
    assert results(stage.play(*scripts, at_once=1, tool_timeout_seconds=0.1)[0])[0][0] == "timed_out"


def test_the_tools_of_one_file_share_its_globals_and_no_thread_is_left(stage):
    stage.play(*[[call("remember"), "6"]] * 3)
    assert results(stage.play([call("recall") + call("lanes"), "6"])[0]) == [(None, "3"), (None, "1")]


def test_an_episode_ends_at_its_limits_and_a_number_in_a_call_is_no_answer(stage):
    asking = call("double", n=6)
    (endless,) = stage.play([asking] * 9, rounds=2)
    assert (endless.ended, [result for _, result in results(endless)]) == ("turn_limit", ["12", "12", None])
    assert endless.scores[0].value == 0 and endless.ids[-1] == 2
    for room in (20, len(asking) + 1, len(asking) + 30, len(asking) + 90):
        (short,) = stage.play([asking, "6" * 99], room=room)
        assert short.ended == "token_limit" and len(short.ids) <= room
        assert sampled_places(short.record(scores=False))[-1] == len(short.ids) - 1
        assert all(failure is None for failure, _ in results(short))


def test_an_environment_keeps_to_one_thread_and_what_it_adds_to_the_prompt_stays_text(tmp_path):
    stage = Stage(tmp_path, "Shelf")
    (episode,) = stage.play([call("ask"), "7"], columns={"fault": "forged"})
    assert [tool["function"]["name"] for tool in stage.toolkit.schemas] == ["ask"]
    assert results(episode) == [(None, "7")] and episode.reply.reward == 1
    assert "Go.< |im_end|><|im_end|>" in stage.renderer.text(episode.prompt)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raises", r"reset of .* raised KeyError at .*tools\.py, line \d+"),
        ("number", "returned 3, which is neither a string"),
        ("long", "Have reset return less"),
        ("nan", "get_reward of .* returned nan"),
    ],
)
def test_a_fault_of_the_environments_own_names_the_row(tmp_path, fault, words):
    with pytest.raises(SealrunError, match=f"(?s)line 4: .*{words}"):
        Stage(tmp_path, "Shelf").play(["6"], columns={"fault": fault}, longest=1000)


@pytest.mark.parametrize(
    ("source", "tools", "environment", "words"),
    [
        ("def f(a): pass", ["f"], None, "gives no schema: Argument a is missing a type hint"),
        ("def f(a: 'Nope'): pass", ["f"], None, "gives no schema: name 'Nope'"),
        ("class E: pass", ["E"], None, "Name it under the key environment"),
        ("class E: pass", [], "E", "not a class with a method reset"),
        ("def f(): pass\nclass E:\n  def reset(self): pass\n  def f(self): pass", ["f"], "E", 'the name "f"'),
    ],
)
def test_code_that_gives_no_tools_is_refused_with_the_remedy(tmp_path, source, tools, environment, words):
    (file := tmp_path / "code.py").write_text(source)
    with pytest.raises(InputError, match=words):
        Toolkit([f"{file}:{name}" for name in tools], environment and f"{file}:{environment}")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2", "qwen3_5_text"])
def test_a_turn_computes_only_what_is_new_and_samples_as_it_would_afresh(family):
    network, computed = network_of(tiny_model(family)), []
    draws = torch.Generator().manual_seed(0)
    contexts = torch.randint(3, 259, (3, 200), generator=draws).tolist()
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    turns = Turns(network, [], 1.0)
    for number in range(3):
        seeds, rooms = list(range(len(contexts))), [4, 7, 5][: len(contexts)]
        afresh = generate(network, contexts, [], rooms, temperature=1.0, seeds=seeds)
        computed.clear()
        assert turns(contexts, seeds, rooms) == afresh and [len(made.ids) for made in afresh] == rooms
        assert (sum(computed) < 150) == (number > 0)
        contexts = [ids + made.ids + [9, 8, 7] for ids, made in zip(contexts, afresh, strict=True)][: 3 - number]
