"""A tiny codec, tones, and speech recipes."""

from functools import cache

import numpy as np
import soundfile

from sealrun.storage import cache_folder
from support.recipes import write_recipe

BOOKS, ENTRIES = 3, 32


@cache
def tiny_codec(seed=0):
    """The folder of a Mimi with random weights, at the real one's 12.5 frames a second. No test may change it."""
    import torch
    from transformers import MimiConfig, MimiModel

    torch.manual_seed(seed)
    widths = {"hidden_size": 16, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "upsample_groups": 16}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    model = MimiModel(MimiConfig(num_filters=2, num_quantizers=4, codebook_size=ENTRIES, **widths, **layers))
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):
            buffer.normal_(std=0.01)
    folder = cache_folder("test-models") / f"mimi-{seed}"
    model.save_pretrained(folder)
    return folder


def write_tone(path, seconds=0.3, pitch=440, rate=16_000, channels=1):
    """Of 16-bit samples, so that every format holds the same ones."""
    wave = (np.sin(np.arange(round(seconds * rate)) * 2 * np.pi * pitch / rate) * 16_000).astype(np.int16)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.stack([wave] * channels, axis=1), rate)
    return path


def recorded_rows(folder, count):
    return [
        {"text": f"tone {n}", "audio": write_tone(folder / f"{n}.wav", 0.2 + n / 20, 200 + 150 * n).name}
        for n in range(count)
    ]


def coded_rows(count, start=0):
    """Row n has 1 + n % 4 frames."""
    return [
        {"text": f"row {n}", "codes": np.random.default_rng(n).integers(ENTRIES, size=(1 + n % 4, BOOKS)).tolist()}
        for n in range(start, start + count)
    ]


def write_speech_recipe(folder, name="run", rows=None, speech=None, **keys):
    speech = {"codec": {"name": str(tiny_codec()), "codebooks": BOOKS}} | (speech or {})
    rows = coded_rows(10) if rows is None and not (folder / "train.jsonl").exists() else rows
    return write_recipe(folder, name, rows, **{"method": "speech", "lora": None, "speech": speech} | keys)
