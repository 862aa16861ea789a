"""Writes FOLDER/ladder.yaml: the full-size ladder, with generated rows, a small backbone and a small random codec.

    python stand_in.py FOLDER
    sealrun plan FOLDER/ladder.yaml
    sealrun train FOLDER/ladder.yaml --smoke --workers 2
    sealrun train FOLDER/ladder.yaml --canary --workers 2

Nothing is downloaded. The rows are noise and tones, so the model learns no speech from them.
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from ruamel.yaml import YAML
from transformers import ByT5Tokenizer, MimiConfig, MimiModel

ROWS = [6000, 4097, 4096, 2500, 1500, 800, 400, 200, 100, 12]
BACKBONE = {
    "model_type": "qwen3",
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
TALKER = {"hidden_size": 80, "intermediate_size": 304, "num_hidden_layers": 1}
FRAME_SECONDS = 0.08


def write_stand_in(folder: Path) -> Path:
    recipe = YAML(typ="safe").load(Path(__file__).with_name("ladder.yaml"))
    recipe["model"] = {"config": BACKBONE, "tokenizer": "./tokenizer"}
    recipe["speech"] |= {"codec": {"name": "./codec", "codebooks": 12}, "talker": TALKER}
    recipe["training"] |= {"bf16": False, "use_cpu": True}
    folder.mkdir(parents=True)
    ByT5Tokenizer().save_pretrained(folder / "tokenizer")
    small_mimi().save_pretrained(folder / "codec")
    for number, (stage, count) in enumerate(zip(recipe["stages"], ROWS, strict=True)):
        write_rows(folder / "data" / stage["name"], count, np.random.default_rng(number), recorded=count == ROWS[-1])
    YAML().dump(recipe, folder / "ladder.yaml")
    return folder / "ladder.yaml"


def small_mimi() -> MimiModel:
    """It has the frame rate and the codebooks of the real one."""
    torch.manual_seed(0)
    widths = {"hidden_size": 16, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "upsample_groups": 16}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    model = MimiModel(MimiConfig(num_filters=2, num_quantizers=12, **widths, **layers))
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):
            buffer.normal_(std=0.01)
    return model


def write_rows(folder: Path, count: int, random: np.random.Generator, *, recorded: bool) -> None:
    """With ready codes, or with WAV files for the codec to encode."""
    folder.mkdir(parents=True)
    with (folder / "rows.jsonl").open("w") as file:
        for number in range(count):
            frames, text = 2 + number % 3, f"{folder.name} {number}"
            seconds = frames * FRAME_SECONDS
            row = {"text": text, "language": "en", "timing": [{"text": text, "start": 0.02, "end": seconds}]}
            if recorded:
                row["audio"] = f"{number}.wav"
                tone = np.sin(np.arange(round(seconds * 16_000)) * random.uniform(0.05, 0.5)) / 2
                soundfile.write(folder / row["audio"], tone, 16_000)
            else:
                row["codes"] = random.integers(2048, size=(frames, 12)).tolist()
            file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Give the name of a new folder: python stand_in.py FOLDER")
    print(write_stand_in(Path(sys.argv[1])))
