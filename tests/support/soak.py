"""Kills real runs at random moments and damages their checkpoints. Each must end as an unbroken run does.

`make soak` makes 200 kills; the tests make a few of each kind.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from support.processes import Command, start_ranks
from support.recipes import grpo_recipe, sums, write_recipe, write_rows
from support.tiny import shared_tiny_model, tiny_config

_EVERY_STEP = {"every_steps": 1, "keep": 3}
_DROPOUT = {"r": 4, "dropout": 0.2}


def sft(folder, name, steps):
    training = {"max_steps": steps}
    evaluation = {"split": 0.2, "every_steps": 5}
    return write_recipe(folder, name, training=training, lora=_DROPOUT, evaluation=evaluation, checkpoint=_EVERY_STEP)


def grpo(folder, name, steps):
    return grpo_recipe(folder, name, training={"max_steps": steps, "beta": 0.1}, lora=_DROPOUT, checkpoint=_EVERY_STEP)


def ladder(folder, name, steps):
    stages = [
        {"name": f"s{n}", "dataset": str(write_rows(folder / f"{n}.jsonl", sums(7, 10 * n))), "max_steps": steps // 4}
        for n in range(4)
    ]
    training = {"max_steps": None, "warmup_steps": 3}
    return write_recipe(folder, name, dataset=None, stages=stages, training=training, lora=None, checkpoint=_EVERY_STEP)


def decentralized(folder, name, steps):
    return write_recipe(
        folder,
        name,
        rows=[{"text": f"{n} and {n} make {2 * n}."} for n in range(60)],
        method="pretrain",
        model={"config": tiny_config(), "tokenizer": str(shared_tiny_model())},
        lora=None,
        training={"max_steps": steps, "max_length": 16},
        decentralized={"num_models": 4, "topology": "one_peer_exponential"},
        checkpoint=_EVERY_STEP,
    )


KINDS = {
    "sft": (sft, 1),
    "grpo": (grpo, 1),
    "ladder": (ladder, 1),
    "decentralized": (decentralized, 1),
    "two workers": (sft, 2),
}


def start(recipe, workers):
    arguments = "train", recipe, "--json"
    return start_ranks(workers, *arguments) if workers > 1 else [Command(*arguments)]


def finish(recipe, workers):
    ranks = [rank.wait() for rank in start(recipe, workers)]
    assert [rank.status for rank in ranks] == [0] * workers, "\n".join(rank.stderr for rank in ranks)
    return ranks[0].json


def kill(recipe, run, workers, draw):
    """Returns where the kill landed, or None if the run finished first."""

    def seals():
        return set(run.glob("checkpoints/step-*"))

    def saves():
        return set(run.glob("checkpoints/.*.partial"))

    sealed, saving, ranks = seals(), saves(), start(recipe, workers)
    moment = draw.choice(["start", "update", "update", "save", "save"])
    if moment == "save":
        ranks[0].wait_until(lambda: saves() - saving)
    elif moment == "update":
        ranks[0].wait_until(lambda: seals() - sealed)
    time.sleep(draw.uniform(0, {"start": 0.3, "update": 0.05, "save": 0.002}[moment]))
    victim = draw.choice(ranks)
    victim.send(signal.SIGKILL)
    if moment == "start":  # workers that have not met yet wait for each other, until their launcher ends them
        for rank in ranks:
            rank.send(signal.SIGKILL)
    for rank in ranks:
        rank.wait()
    if victim.status != -signal.SIGKILL:
        assert victim.status == 0, victim.stderr
        return None
    return "during a save" if saves() - saving else "elsewhere"


def damage(run, draw):
    """Spoils the newest checkpoint, if an older one is there to go back to."""
    checkpoints = sorted(run.glob("checkpoints/step-*"))
    if len(checkpoints) < 2 or (run / "seal.json").exists():
        return False
    file = draw.choice(sorted(checkpoints[-1].iterdir()))
    data = bytearray(file.read_bytes())
    how = draw.choice(["flip", "cut", "remove"])
    if how == "remove":
        file.unlink()
    elif how == "cut":
        file.write_bytes(data[: draw.randrange(len(data) - 1)])
    else:
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        file.write_bytes(data)
    return True


def soak(folder, kind, kills, seed=0, steps=24):
    """Breaks runs of one kind until `kills` kills have landed, and returns what was done."""
    (write, workers), draw, counts = KINDS[kind], random.Random(f"{kind} {seed}"), Counter()
    expected = finish(write(folder, "unbroken", steps), workers)
    while counts["kills"] < kills:
        counts["runs"] += 1
        run = folder / f"run-{counts['runs']}"
        recipe, spoilt = write(folder, run.name, steps), set()
        while counts["kills"] < kills and (place := kill(recipe, run, workers, draw)):
            counts.update(["kills", f"kills {place}"])
            whole = {path.stat().st_mtime_ns for path in run.glob("checkpoints/step-*")}
            if draw.random() < 0.4 and not whole & spoilt and damage(run, draw):
                spoilt.add(max(run.glob("checkpoints/step-*")).stat().st_mtime_ns)
                counts["damaged checkpoints"] += 1
        assert finish(recipe, workers)["weights_sha256"] == expected["weights_sha256"], f"{run} has other weights"
        for log in {path.name for path in folder.glob("unbroken/*.jsonl")} - {"events.jsonl"}:
            assert (run / log).read_bytes() == (folder / "unbroken" / log).read_bytes(), f"{run / log} differs"
        verified = Command("verify", run).wait()
        assert verified.status == 0, verified.stdout
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments, total = parser.parse_args(), Counter()
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            counts = soak(Path(folder), kind, -(-arguments.kills // len(KINDS)), arguments.seed)
        print(f"{kind}: {dict(sorted(counts.items()))}", flush=True)
        total += counts
    print(f"Every run ended with the bits of an unbroken one: {dict(sorted(total.items()))}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(SEALRUN_CACHE=cache, OMP_NUM_THREADS="1")
        main()
