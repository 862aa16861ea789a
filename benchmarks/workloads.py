"""The rows, models and recipes that the speed benchmark runs."""

import json
import random
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from sealrun.storage import Json, cache_folder, hash_file, write_json, write_text

FIXED_FILES = Path(__file__).parents[2] / "shared" / "bench"
MODEL = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "allow_download": True}
ROWS_PER_UPDATE, GENERATIONS, COMPLETION_TOKENS, GREEDY_ROWS = 16, 8, 80, 32
_TEXT = "time year people way day thing world life hand part child eye place work week case point number group"
_WORDS = _TEXT.split()


def likeness(completions: list[Any], solution: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A graded reward. Its noise keeps equal completions apart, so that no group is ever skipped."""
    noise = random.Random(str(completion_ids))
    pairs = zip(completions, solution, strict=True)
    return [SequenceMatcher(None, made[0]["content"], wanted).ratio() + noise.random() / 100 for made, wanted in pairs]


def rows_file(name: str) -> Path:
    """The fixed workload if it lies beside the checkout, and else generated rows of the same shape."""
    if (fixed := FIXED_FILES / f"{name}.jsonl").exists():
        return fixed
    draw, path = random.Random(name), cache_folder("benchmarks") / f"{name}.jsonl"

    def words(least: int, most: int) -> str:
        return " ".join(draw.choices(_WORDS, k=draw.randint(least, most)))

    system = {"role": "system", "content": "Answer with one JSON tool call. " + " ".join(_WORDS * 16)[:1700]}
    rows = []
    for _ in range(256):
        if name == "math-sft":
            prompt, answer = [{"role": "user", "content": words(30, 90)}], words(50, 190)
        else:
            request = words(7, 14)
            arguments = dict(
                zip(("first", "second", "third", "fourth"), request.split()[: draw.randint(2, 4)], strict=False)
            )
            prompt = [system, {"role": "user", "content": request}]
            answer = json.dumps({"name": "note_the_words", "arguments": arguments})
        target = (
            {"solution": answer} if name == "tools-grpo" else {"completion": [{"role": "assistant", "content": answer}]}
        )
        rows.append({"prompt": prompt} | target)
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_recipe(folder: Path, workload: str, *, cuda: bool) -> Path:
    is_sft = workload.endswith("-sft")
    training: Json = {"global_batch_size": ROWS_PER_UPDATE, "max_steps": 16, "bf16": cuda, "use_cpu": not cuda}
    recipe: Json = {
        "model": _random_qwen() if cuda else MODEL if is_sft else _briefly_tuned(),
        "dataset": str(rows_file(workload if is_sft else "tools-grpo")),
        "data": {"duplicates": "keep"},
        "output_dir": "run",
        "lora": {"r": 16, "alpha": 32},
        "training": training,
    }
    if not is_sft:
        training |= {"num_generations": GENERATIONS, "max_completion_length": COMPLETION_TOKENS}
        recipe |= {"method": "grpo", "rewards": [f"{__file__}:likeness"]}
    write_json(folder / "recipe.json", recipe)
    return folder / "recipe.json"


def _briefly_tuned() -> str:
    """A model that writes a call and stops, so that completions have realistic and unequal lengths."""
    import sealrun

    rows = rows_file("tools-sft")
    folder = cache_folder("benchmarks") / hash_file(rows)[:16]
    if not (folder / "merged").exists():
        training = {"global_batch_size": 4, "max_steps": 12, "learning_rate": 2e-3}
        recipe = {"model": MODEL, "dataset": str(rows), "output_dir": "run", "lora": {"r": 16, "alpha": 32}}
        write_json(folder / "recipe.json", recipe | {"training": training, "data": {"duplicates": "keep"}})
        sealrun.train(folder / "recipe.json", allow_environment_change=True)
        sealrun.export(folder / "run", folder / "merged", merge=True)
    return str(folder / "merged")


def _random_qwen() -> str:
    """Qwen3-0.6B's shape, with a tokenizer that is made here. It needs no download."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

    folder = cache_folder("benchmarks") / "random-qwen3"
    if not (folder / "model.safetensors").exists():
        core = ByteLevelBPETokenizer()
        texts = [rows_file(name).read_text() for name in ("tools-sft", "math-sft")]
        core.train_from_iterator(texts, vocab_size=3000, special_tokens=["<|im_start|>", "<|im_end|>"])
        template = (
            "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
            "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
        )
        ends = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
        PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, chat_template=template, **ends).save_pretrained(
            folder
        )
        shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151_936}
        heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
        config = Qwen3Config(**shape, **heads, tie_word_embeddings=True, eos_token_id=1)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
