"""Tiny recipes and rows."""

import json

from support.tiny import shared_tiny_model


def sums(count, start=0):
    return [{"prompt": f"{n}+{n % 7}", "completion": str(n + n % 7)} for n in range(start, start + count)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_recipe(folder, name="run", rows=None, **keys):
    """Writes NAME.json, which trains a tiny Llama into NAME/. `training` adds to the defaults; None removes a key."""
    training = {"max_steps": 4, "global_batch_size": 4, "learning_rate": 1e-2} | keys.pop("training", {})
    recipe = {
        "model": keys.pop("model", None) or str(shared_tiny_model()),
        "dataset": "train.jsonl",
        "output_dir": name,
        "training": {key: value for key, value in training.items() if value is not None},
        "lora": {"r": 4},
        **keys,
    }
    if rows is not None or not (folder / "train.jsonl").exists():
        write_rows(folder / "train.jsonl", sums(10) if rows is None else rows)
    path = folder / f"{name}.json"
    path.write_text(json.dumps({key: value for key, value in recipe.items() if value is not None}))
    return path


LETTERS = "sum(c.isalpha() and c.isascii() for c in text) / 6"


def grpo_recipe(folder, name="run", reward=LETTERS, **keys):
    (folder / f"{name}.py").write_text(
        "def reward(completions, number, completion_ids, **rest):\n"
        f"    return [{reward} for text, n, ids in zip(completions, number, completion_ids)]\n"
    )
    steps = {"global_batch_size": 8, "num_generations": 4, "max_completion_length": 6} | keys.pop("training", {})
    keys = {"rows": [{"prompt": f"say {n}", "number": n} for n in range(6)], "rewards": [f"{name}.py:reward"]} | keys
    return write_recipe(folder, name, method="grpo", training=steps, **keys)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def training_lines(run):
    return [line for line in read_lines(run / "metrics.jsonl") if "loss" in line]
