"""Tiny learners, whose task a tiny model learns in a second: to name the side that a request ends with."""

import json

from sealrun.learner import commands, ticking
from sealrun.learner.home import find_home
from sealrun.learner.status import learner_status
from sealrun.learner.store import open_store
from sealrun.plans.documents import override
from support.recipes import write_recipe, write_rows

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}
    for name in ("up", "down")
]


def sides(count, start=0, *, wrong=False):
    """With `wrong`, every label is the other side."""
    return [
        {"prompt": f"{n:03d} {'<>'[n % 2]}", "completion": "LR"[(n + wrong) % 2]} for n in range(start, start + count)
    ]


def call(prompt, name, **arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "tool_calls": calls}]}


def calls(count, start=0, *, wrong=False):
    return [call(f"{n:03d} {'^v'[n % 2] * 4}", ("up", "down")[(n + wrong) % 2]) for n in range(start, start + count)]


class Learner:
    """Writes a recipe and a learner file. `keys` are dotted keys of the learner file, and `recipe` the recipe's."""

    def __init__(self, folder, keys=None, *, rows=None, tools=None, **recipe):
        self.folder, self.file, self.home = folder, folder / "learner.json", folder / "home"
        if tools:
            (folder / "tools.json").write_text(json.dumps(tools))
            recipe["data"] = {"tools": "tools.json"} | recipe.get("data", {})
        recipe["training"] = {"max_steps": 40, "global_batch_size": 8} | recipe.get("training", {})
        write_recipe(folder, "recipe", sides(160) if rows is None else rows, **{"lora": None} | recipe)
        self.document = {
            "recipe": "recipe.json",
            "home": "home",
            "scorer": "tool_call" if tools else "exact",
            "max_new_tokens": 64 if tools else 2,
            "holdouts": {"dev": 4, "test": 12, "fresh": 10},
            "trigger": {"min_new_rows": 20},
            "mining": {"max_rows": 0},
        }
        self.set(keys or {})

    def set(self, keys):
        self.document = override(self.document, keys)
        self.file.write_text(json.dumps(self.document))

    def tick(self, **options):
        return ticking.tick(self.file, **options)

    def run(self, kind, **options):
        """A tick that must be of this kind, and must not fail."""
        result = self.tick(**options)
        assert (result["kind"], result["failures"]) == (kind, []), result
        return result

    def add(self, rows, origin=None):
        return commands.add(self.file, write_rows(self.folder / "more.jsonl", rows), origin)

    def status(self):
        return learner_status(self.file)

    def receipts(self, round=-1):
        return {receipt["step"]: receipt for receipt in self.status()["rounds"][round]["receipts"]}

    def store(self):
        return open_store(find_home(self.file))
