"""Kills real runs at random moments, among other mishaps. Each must end as an unbroken run does.

`make soak` makes 2,000 kills; the tests make a few of each kind.
"""

import argparse
import math
import os
import random
import shutil
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from support import mishaps
from support.agents import table_recipe
from support.preferences import pairs, preference_recipe
from support.processes import Command
from support.recipes import grpo_recipe, sums, write_recipe, write_rows
from support.s3 import S3
from support.tiny import shared_tiny_model, tiny_config

_EVERY_STEP = {"every_steps": 1, "keep": 3}
_DROPOUT = {"r": 4, "dropout": 0.2}
_SHARES = 3


def sft(folder, name, steps, **keys):
    training = {"max_steps": steps}
    evaluation = {"split": 0.2, "every_steps": 5}
    keys = {"lora": _DROPOUT, "checkpoint": _EVERY_STEP} | keys
    return write_recipe(folder, name, training=training, evaluation=evaluation, **keys)


def shared(write):
    return partial(write, runtime={"shares": _SHARES, "max_silence_seconds": 3})


def copied(folder, name, steps):
    return sft(folder, name, steps, checkpoint=_EVERY_STEP | {"remote": f"s3://bucket/{name}"})


def grpo(folder, name, steps, **keys):
    training = {"max_steps": steps, "beta": 0.1}
    return grpo_recipe(folder, name, training=training, lora=_DROPOUT, checkpoint=_EVERY_STEP, **keys)


def agent(folder, name, steps, **keys):
    return table_recipe(folder, name, training={"max_steps": steps}, lora=_DROPOUT, checkpoint=_EVERY_STEP, **keys)


def dpo(folder, name, steps, **keys):
    """All weights are trained, so the reference's numbers must outlive each mishap."""
    keys |= {"lora": None, "evaluation": {"split": 0.2, "every_steps": 5}, "checkpoint": _EVERY_STEP}
    return preference_recipe(folder, name, rows=pairs(40), training={"max_steps": steps}, **keys)


def kto(folder, name, steps):
    return preference_recipe(folder, name, "kto", training={"max_steps": steps}, lora=_DROPOUT, checkpoint=_EVERY_STEP)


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
    "sft on workers": (shared(sft), _SHARES, 3),
    "grpo on workers": (shared(grpo), _SHARES, 2),
    "dpo on workers": (shared(dpo), _SHARES, 2),
    "agent on workers": (shared(agent), _SHARES, 2),
    "kto": (kto, 1, 1),
    "s3": (copied, 1, 1),
    "sft": (sft, 1, 4),
    "grpo": (grpo, 1, 3),
    "ladder": (ladder, 1, 3),
    "decentralized": (decentralized, 1, 4),
}
"""The recipe, the most workers, and its part of the kills."""


def finish(victim):
    ranks = [rank.wait() for rank in victim.start()]
    assert [rank.status for rank in ranks] == [0] * len(ranks), "\n".join(rank.stderr for rank in ranks)
    return ranks[0].json


def damage_checkpoint(victim, spoilt):
    """The newest one, if an older one is there to go back to."""
    checkpoints = sorted(victim.run.glob("checkpoints/step-*"))
    untouched = not {path.stat().st_mtime_ns for path in checkpoints} & spoilt
    if len(checkpoints) > 1 and untouched and not (victim.run / "seal.json").exists():
        mishaps.spoil(victim.draw.choice(sorted(checkpoints[-1].iterdir())), victim.draw)
        spoilt.add(checkpoints[-1].stat().st_mtime_ns)
        victim.counts["damaged checkpoints"] += 1


def soak(folder, kind, kills, seed=0, steps=24, slow_mishaps=False):
    """Breaks runs of one kind until `kills` kills have landed, and returns what was done."""
    (write, workers, _), draw, counts = KINDS[kind], random.Random(f"{kind} {seed}"), Counter()
    (disk := folder / "disk").mkdir()
    with S3() as store, mishaps.small_disk(disk) if slow_mishaps else nullcontext() as can_fill:
        odds = {
            mishaps.kill: 12,
            mishaps.suspend: 2,
            mishaps.damage_cache: 3,
            mishaps.fill_disk: 1 if can_fill else 0,
            mishaps.freeze: 1 if slow_mishaps and workers > 1 else 0,
            mishaps.lose_machine: 6 if kind == "s3" else 0,
        }

        def victim_called(name):
            env = store.environment | {"SEALRUN_CACHE": str(folder / "cache")}
            return mishaps.Victim(write(disk, name, steps), workers, env, draw, counts, ("s3://bucket",))

        expected = finish(victim_called("unbroken"))
        while counts["kills"] < kills:
            counts["runs"] += 1
            victim, spoilt = victim_called(f"run-{counts['runs']}"), set()
            store.fail_at_random(draw.random(), rate=0.05)
            while counts["kills"] < kills and not draw.choices(list(odds), list(odds.values()))[0](victim):
                if draw.random() < 0.4:
                    damage_checkpoint(victim, spoilt)
            store.fail_at_random(0, rate=0)
            run, result = victim.run, finish(victim)
            assert result["weights_sha256"] == expected["weights_sha256"], f"{run} has other weights"
            assert result["same_bits"], f"{run} does not claim the same bits"
            for log in {path.name for path in disk.glob("unbroken/*.jsonl")} - {"events.jsonl"}:
                assert (run / log).read_bytes() == (disk / "unbroken" / log).read_bytes(), f"{run / log} differs"
            verified = Command("verify", run).wait()
            assert verified.status == 0, verified.stdout
            shutil.rmtree(run)
    return counts + Counter({"failed requests to S3": len(store.faults)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", action="append", choices=KINDS, help="only this kind's share of the kills")
    arguments = parser.parse_args()

    def one(kind):
        with tempfile.TemporaryDirectory() as folder:
            kills = math.ceil(arguments.kills * KINDS[kind][2] / sum(part for *_, part in KINDS.values()))
            try:
                counts = soak(Path(folder), kind, kills, arguments.seed, slow_mishaps=True)
            except Exception as error:
                print(f"{kind} failed: {error}", flush=True)
                raise
        print(f"{kind}: {dict(sorted(counts.items()))}", flush=True)
        return counts

    shared_tiny_model()
    with ThreadPoolExecutor(3) as pool:
        total = sum(pool.map(one, arguments.kind or KINDS), Counter())
    print(f"Every run ended with the bits of an unbroken one: {dict(sorted(total.items()))}")
    if not total["full disks"]:
        print("No disk was filled. That needs the right to mount a tmpfs.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(SEALRUN_CACHE=cache, OMP_NUM_THREADS="1")
        main()
