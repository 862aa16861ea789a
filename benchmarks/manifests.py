"""How planning and starting a speech run scale with the rows of its manifests.

Run alone as `python -m benchmarks.manifests [ROWS]`.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.figures import Figure

SHARD, BOOKS, FRAMES, HELD_OUT, BATCH = 10_000, 12, 4, 1_000, 64
# A child's peak memory starts from its parent's, which may hold torch. So a small process starts the command.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
if done.returncode not in (0, 75):
    sys.exit(done.stderr)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss / 1e6 * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, peak)
"""
# The imports would hide any growth, so this one reports what comes after them.
AFTER_IMPORTS = """
import sys, time
from pathlib import Path
from sealrun.operations import planning, training
import sealrun.training.objectives.speech, sealrun.training.stepper
from transformers import AutoTokenizer, LlamaForCausalLM
start = time.process_time()
training.train(planning.plan(Path(sys.argv[1]), [f"output_dir={sys.argv[2]}"]), pause_after=1)
print(time.process_time() - start)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.cpu_seconds:.3g} CPU s, {self.megabytes:,.0f} MB"


def measure(rows: int = 1_000_000) -> list[Figure]:
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, SEALRUN_CACHE=f"{name}/cache"):
        folder, sizes = Path(name), (rows // 10, rows)
        write_model_and_codec(folder)
        write_rows(folder / "held-out.jsonl", range(rows, rows + HELD_OUT))
        shards = [range(start, min(start + SHARD, rows)) for start in range(0, rows, SHARD)]
        files = [str(write_rows(folder / f"{shard.start:09}.jsonl", shard)) for shard in shards]
        made, planned, started, own = [], [], [], []
        for size in sizes:
            recipe = str(write_recipe(folder, size))
            made.append(run("manifest", *files[: -(-size // SHARD)], "--recipe", recipe, "-o", f"{name}/{size}"))
            planned.append(median([run("plan", recipe) for _ in range(3)]))
            first = ("train", recipe, "--set=runtime.max_invocation_seconds=0.001")
            started.append(median([run(*first, f"--set=output_dir=run-{size}-{n}") for n in range(3)]))
            script = [sys.executable, "-c", AFTER_IMPORTS, recipe, f"own-{size}"]
            own.append(float(subprocess.check_output(script, stderr=subprocess.DEVNULL, text=True).split()[-1]))
    growth = f"from {sizes[0]:,} to {rows:,} rows a stage"
    return [
        Figure(f"`manifest`, {rows:,} speech rows", made[1].seconds, "s", "", f"{made[1]}, {len(files)} shards"),
        *(
            Figure(f"`plan`, ten stages of {size:,} rows", cost.seconds, "s", "under 2", f"{cost}, median of 3")
            for size, cost in zip(sizes, planned, strict=True)
        ),
        Figure(f"Start to first update, {growth}: time", started[1].seconds / started[0].seconds, "×", "under 2"),
        Figure("The same, CPU time", started[1].cpu_seconds / started[0].cpu_seconds, "×", "under 2"),
        Figure(
            "The same, CPU time without imports", own[1] / own[0], "×", "under 2", f"{own[0]:.3g} and {own[1]:.3g} s"
        ),
        Figure("The same, peak memory", started[1].megabytes / started[0].megabytes, "×", "under 2"),
        Figure("Those starts", None, note=f"{started[0]}; {started[1]}; whole processes, medians of 3"),
    ]


def write_model_and_codec(folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder / "tokenizer")
    # With ready codes, the codec's weights are hashed and never loaded.
    (folder / "codec").mkdir()
    (folder / "codec/model.safetensors").write_bytes(bytes(1024))
    codec = {"sampling_rate": 24_000, "upsampling_ratios": [8, 6, 5, 4], "codebook_size": 2048, "audio_channels": 1}
    (folder / "codec/config.json").write_text(json.dumps({"model_type": "mimi"} | codec))


def write_rows(path: Path, numbers: range) -> Path:
    draw = random.Random(numbers.start)
    clips = [json.dumps([draw.choices(range(2048), k=BOOKS) for _ in range(FRAMES - 1)])[1:] for _ in range(101)]
    with path.open("w") as file:
        for number in numbers:
            own = [*divmod(number, 2048), *[0] * (BOOKS - 2)]
            file.write(f'{{"text": "This is number {number}.", "codes": [{own}, {clips[number % 101]}}}\n')
    return path


def write_recipe(folder: Path, rows: int) -> Path:
    config = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    recipe = {
        "method": "speech",
        "model": {"config": {"model_type": "llama", "vocab_size": 257} | config, "tokenizer": "./tokenizer"},
        "speech": {"codec": {"name": "./codec", "codebooks": BOOKS}},
        "stages": [{"name": f"stage-{number}", "dataset": str(rows)} for number in range(10)],
        "evaluation": {"dataset": "held-out.jsonl"},
        "training": {"global_batch_size": BATCH, "use_cpu": True},
        "output_dir": "run",
    }
    path = folder / f"{rows}.json"
    path.write_text(json.dumps(recipe))
    return path


def run(*arguments: str) -> Cost:
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "sealrun", *arguments]
    return Cost(*map(float, subprocess.check_output(command, text=True).split()))


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


if __name__ == "__main__":
    for figure in measure(*map(int, sys.argv[1:])):
        print(figure)
