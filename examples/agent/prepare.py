"""Makes up the data: bare sums for the warm-up, and word problems to train on and to test with."""

import json
import random
from pathlib import Path

from calculator import calculate
from transformers.utils import get_json_schema

STORIES = {
    "+": [
        "{name} has {a} {things} and finds {b} more. How many now?",
        "There are {a} red {things} and {b} blue ones. How many in all?",
        "After losing {b} {things}, {name} has {a}. How many at first?",
    ],
    "-": [
        "{name} has {a} {things} and sells {b}. How many are left?",
        "{name} has {b} {things} and wants {a}. How many are missing?",
        "Of {a} {things}, {b} are broken. How many are whole?",
    ],
    "*": [
        "{name} has {b} boxes with {a} {things} each. How many in all?",
        "A shop sells {a} {things} a day. How many in {b} days?",
        "Each of {a} children gets {b} {things}. How many is that?",
    ],
    "/": [
        "{b} friends share {a} {things} equally. How many does each get?",
        "{name} packs {a} {things}, {b} to a bag. How many bags?",
        "{a} {things} stand in {b} equal rows. How many in a row?",
    ],
}
NAMES = ["Ada", "Ben", "Eva", "Kim", "Max", "Sam"]
THINGS = ["books", "coins", "cups", "pens", "plates", "toys"]
WORD_PROBLEMS = {"train": 400, "dev": 96, "test": 300}
WARM_UP = 96

draw, used = random.Random(0), set()


def new_sum(sign):
    """No pair of numbers comes twice, in any file."""
    while True:
        a, b = draw.randint(100, 999), draw.randint(12, 99)
        a = a * b if sign == "/" else a
        if (a, b) not in used:
            used.add((a, b))
            return a, b, f"{a} {sign} {b}"


def shown_call(sign):
    expression = new_sum(sign)[2]
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    return {
        "messages": [
            {"role": "user", "content": f"What is {expression}?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "calculate", "content": calculate(expression)},
            {"role": "assistant", "content": calculate(expression)},
        ]
    }


def word_problem(sign):
    a, b, expression = new_sum(sign)
    story = draw.choice(STORIES[sign]).format(a=a, b=b, name=draw.choice(NAMES), things=draw.choice(THINGS))
    return {"prompt": story, "solution": calculate(expression)}


def write(name, make, count):
    rows = (make("+-*/"[number % 4]) for number in range(count))
    Path(f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    Path("data").mkdir(exist_ok=True)
    Path("data/tools.json").write_text(json.dumps([get_json_schema(calculate)]))
    write("warm-up", shown_call, WARM_UP)
    for name, count in WORD_PROBLEMS.items():
        write(name, word_problem, count)
