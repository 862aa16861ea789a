"""Teaches a small model to call four tools, on a synthetic task, and measures it before and after.

Press Ctrl-C at any time. The same command carries on.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import sealrun
from sealrun.cli.app import main as command_line

HERE = Path(__file__).resolve().parent
TRAIN_ROWS, TEST_ROWS = 160, 64

# Each tool's description, and the ways to ask for it. The fields of a request are its arguments.
TASKS = {
    "get_weather": (
        "Tell the weather in a city.",
        ["What's the weather in {city} {day}?", "Will it rain in {city} {day}?", "Forecast for {day} in {city}"],
    ),
    "set_timer": (
        "Start a timer.",
        ["Set a {minutes} minute timer for the {label}", "The {label} needs {minutes} minutes, so time it"],
    ),
    "translate": (
        "Translate a word.",
        ["How do you say {word} in {language}?", "Translate {word} into {language}", "The {language} for {word}?"],
    ),
    "switch_light": (
        "Switch a room's light.",
        ["Turn {state} the {room} light", "Lights {state} in the {room}", "I want the {room} lamp {state}"],
    ),
}
VALUES = {
    "city": "Oslo Lima Cairo Dublin Tokyo Madrid Nairobi Toronto Vienna Hanoi Lisbon Leeds Porto Bergen Accra Geneva "
    "Krakow Austin Bogota Manila Naples Riga Dakar Kyoto Tunis Malmo Sydney Ankara Bristol Tampa "
    "Denver Perth Zurich Quito Seoul",
    "day": "today tomorrow tonight",
    "label": "pasta rice tea laundry pizza bread soup cake coffee chicken dough eggs beans noodles roast muffins "
    "dryer lentils salmon cookies porridge potatoes waffles curry risotto paint fish toast glue stew",
    "minutes": " ".join(map(str, range(2, 60))),
    "word": "apple river window friend winter bridge garden cheese morning horse ticket spoon forest candle mirror "
    "basket thunder pillow butter station wallet rabbit ladder ocean sugar island pencil cloud door milk",
    "language": "French German Spanish Italian Polish Dutch Swedish Greek",
    "room": "kitchen bedroom garage hallway office attic bathroom basement porch studio nursery lounge den shed loft "
    "patio gym closet foyer balcony stairwell conservatory playroom parlor terrace "
    "pantry library cellar lobby workshop",
    "state": "on off",
}
NEW_IN_TEST = {"city", "label", "word", "room"}
"""Every held-out request names one of these that no training row does, so memorising cannot pass."""


def fields(request: str) -> list[str]:
    return [name for name in VALUES if f"{{{name}}}" in request]


def tools() -> list[dict]:
    def parameters(names: list[str]) -> dict:
        properties = {name: {"type": "integer" if name == "minutes" else "string"} for name in names}
        return {"type": "object", "properties": properties, "required": names}

    return [
        {"type": "function", "function": {"name": name, "description": text, "parameters": parameters(fields(asks[0]))}}
        for name, (text, asks) in TASKS.items()
    ]


def rows(count: int, *, held_out: bool) -> list[dict]:
    draws, found = random.Random(held_out), {}

    def value(field: str) -> str | int:
        choices = VALUES[field].split()
        if field in NEW_IN_TEST:
            choices = choices[-5:] if held_out else choices[:-5]
        choice = draws.choice(choices)
        return int(choice) if field == "minutes" else choice

    while len(found) < count:
        name = list(TASKS)[len(found) % len(TASKS)]
        request = draws.choice(TASKS[name][1])
        arguments = {field: value(field) for field in fields(request)}
        found[request.format(**arguments)] = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"messages": [{"role": "user", "content": request}, {"role": "assistant", "tool_calls": [call]}]}
        for request, call in found.items()
    ]


def write_task(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tools.json").write_text(json.dumps(tools(), indent=2) + "\n")
    for name, count in {"train": TRAIN_ROWS, "test": TEST_ROWS}.items():
        lines = [json.dumps(row) + "\n" for row in rows(count, held_out=name == "test")]
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return Path(shutil.copyfile(HERE / "recipe.yaml", folder / "recipe.yaml"))


def train(recipe: Path) -> None:
    """`sealrun train RECIPE`, for its progress bar. It exits 75 when it is paused."""
    try:
        command_line(["train", str(recipe)])
    except SystemExit as ending:
        if ending.code in (1, 2):
            print(f"To start the demo afresh, remove {recipe.parent}.", file=sys.stderr)
        if ending.code:
            raise


def compare(recipe: Path) -> None:
    folder, base = recipe.parent, sealrun.plan(recipe)["recipe"]["model"]
    result = sealrun.evaluate(
        folder / "run",
        folder / "test.jsonl",
        scorer="tool_call",
        against="@".join(filter(None, [base["name"], base["revision"]])),
        max_new_tokens=48,
        allow_download=True,
        out=folder / "results.jsonl",
        progress=lambda done, total: print(f"   {done} of {total} completions", flush=True),
    )
    for row, found in list(zip(rows(TEST_ROWS, held_out=True), result["results"], strict=True))[:2]:
        print(f"\n{row['messages'][0]['content']}")
        print(f"  before: {found['against']['completion'][:100]!r}\n  after:  {found['completion'][:100]!r}")
    print(f"\nHeld-out accuracy (the right tool with exactly the right arguments, {TEST_ROWS} synthetic requests):")
    for name, measured in {"before": result["against"], "after": result}.items():
        low, high = measured["interval"]
        print(f"  {name + ':':<7} {measured['score']:6.1%}  (95% interval {low:.0%} to {high:.0%})")
    print(f"\nTry, with .venv/bin on your PATH:\n  sealrun generate {folder / 'run'} 'Is it sunny in Paris today?'")
    print(f"  sealrun verify {folder / 'run'}\n  sealrun inspect {recipe}")


def main(folder: Path) -> None:
    print(f"1. Writing a synthetic task to {folder}: {len(TASKS)} tools, {TRAIN_ROWS} requests, {TEST_ROWS} held out.")
    recipe = write_task(folder)
    print("2. Fine-tuning. Press Ctrl-C to pause; the same command carries on.", flush=True)
    train(recipe)
    print("3. Scoring the model before and after, on the held-out requests.", flush=True)
    compare(recipe)


if __name__ == "__main__":
    try:
        main(Path("runs", "demo"))
    except KeyboardInterrupt:
        print("\nStopped. The same command carries on.", file=sys.stderr)
        sys.exit(75)
    except sealrun.SealrunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
