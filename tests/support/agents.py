"""A tiny model that calls tools at random, and recipes that train it."""

import json
import sys
from functools import cache

from support.recipes import write_recipe, write_rows
from support.tiny import VOCABULARY, tiny_model, tiny_tokenizer


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


CALLS = [call("roll", sides=6), call("roll", sides=20), call("roll", sides=0), call("rule"), "<tool_call>{</tool_call>"]
TOOLS = '''
import os, pathlib, random, time

def _note():
    with pathlib.Path(__file__).with_name("ran").open("a") as file:
        file.write(".")
    time.sleep(random.SystemRandom().random() / 200)

def roll(sides: int, *, seed):
    """Rolls a die.

    Args:
        sides: How many.
    """
    _note()
    return random.Random(seed).randint(1, sides) + (os.environ.get("LOADED") and random.SystemRandom().random() or 0)

class Table:
    def reset(self, number, seed, **row):
        _note()
        self.draws, self.total = random.Random(seed), number
        return f" at table {self.draws.randrange(100)}"

    def roll(self, sides: int):
        """Rolls a die."""
        _note()
        self.total += self.draws.randint(1, sides)
        return {"total": self.total}

    def get_reward(self):
        _note()
        return self.total % 5

def reward(completions, completion_ids, log_metric, **rest):
    log_metric("company", len(completions))
    return [len(turns) + sum(ids) % 3 for turns, ids in zip(completions, completion_ids)]

def seen(environments, log_metric):
    log_metric("total", sum(table.total for table in environments))
    return [table.total / 10 for table in environments]
'''


@cache
def calling_model():
    """Each of `CALLS` is one of its tokens. It prefers those, and after one of them the end of its turn."""
    from sealrun.storage import cache_folder

    tokenizer, folder = tiny_tokenizer(), cache_folder("test-models") / "calling"
    tokenizer.add_tokens(CALLS)
    model = tiny_model(vocab_size=VOCABULARY + len(CALLS), tie_word_embeddings=False).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0], model.lm_head.weight[:, 0] = 8.0, 0.0
    model.lm_head.weight[:, 1:] *= 6
    model.lm_head.weight[[2, *range(VOCABULARY, len(tokenizer))], 0] = model.lm_head.weight.new_tensor(
        [2.1, 2.3, 2.1, 2.0, 2.05, 2.05]
    )
    model.model.embed_tokens.weight[VOCABULARY:, 1], model.lm_head.weight[:, 1] = 1.0, 0.0
    model.lm_head.weight[2, 1] = 9.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def agent_recipe(folder, name="run", code=TOOLS, **keys):
    (folder / "dice.py").write_text(code)
    write_rows(folder / "dev.jsonl", [{"prompt": f"try {n}", "number": n} for n in range(3)])
    steps = {"max_steps": 3, "global_batch_size": 8, "num_generations": 4, "max_completion_length": 400}
    steps |= {"max_tool_calling_iterations": 2, "learning_rate": 2e-3} | keys.pop("training", {})
    usual = {"rows": [{"prompt": f"play {n}", "number": n} for n in range(5)], "rewards": ["dice.py:reward"]}
    usual |= {"tools": None if keys.get("environment") else ["dice.py:roll"], "model": str(calling_model())}
    return write_recipe(folder, name, method="grpo", training=steps, **usual | keys)


def table_recipe(folder, name="run", **keys):
    """With an environment, groups that are drawn again, and an evaluation after each update."""
    steps = {"beta": 0.1, "max_resamples": 1, "top_p": 0.98, "num_generations": 2, "global_batch_size": 6}
    usual = {"environment": "dice.py:Table", "rewards": ["dice.py:seen"], "checkpoint": {"every_steps": 1}}
    usual |= {"evaluation": {"dataset": "dev.jsonl", "every_steps": 1}}
    return agent_recipe(folder, name, training=steps | keys.pop("training", {}), **usual | keys)


def as_script(arguments):
    """For `Command`: as the installed script runs, with the process to itself."""
    from sealrun.cli.app import main

    sys.argv[1:] = arguments
    main()
