"""The rows, models and recipes of the races. The peers import this file too, so it imports Sealrun late."""

import hashlib
import json
import random
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from benchmarks.side import Facts, Task, Turns

ROOT = Path(__file__).resolve().parents[1]
FIXED_FILES, KEPT = ROOT.parent / "shared" / "bench", ROOT / "build" / "benchmarks"
PAIRS_FILE = ROOT.parent / "shared" / "data" / "preferences" / "train.jsonl"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA, STEPS, GENERATIONS, COMPLETION_TOKENS = 16, 32, 16, 8, 80
_TEXT = "time year people way day thing world life hand part child eye place work week case point number group"
_WORDS = _TEXT.split()


@dataclass(frozen=True)
class Shape:
    """A model, and the rows that each workload has on it."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    tie_word_embeddings: bool
    rows: dict[str, int] = field(default_factory=dict)
    others: Facts = field(default_factory=lambda: {"model_type": "qwen3"})


def _rows(short: int, long: int, sampled: int) -> dict[str, int]:
    return {"tools-sft": short, "math-sft": short, "long-sft": long, "sampling": sampled}


_RECURRENT = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 8}
_QWEN3_5 = {"model_type": "qwen3_5_text", "linear_num_value_heads": 8, **_RECURRENT}
_EXPERTS = {"num_local_experts": 32, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.0}
"""With any other coefficient, TRL would add a load-balancing loss that our side does not compute."""
_GPT_OSS = {"model_type": "gpt_oss", "sliding_window": 128, **_EXPERTS}
SHAPES = {
    "qwen3.5-sft": Shape(512, 1792, 4, 4, 1, 256, 16_000, True, others=_QWEN3_5),
    "gpt-oss-sft": Shape(512, 512, 4, 8, 1, 64, 16_000, False, others=_GPT_OSS),
    "1.7B": Shape(2048, 6144, 28, 16, 8, 128, 151_936, True),
    "4B": Shape(2560, 9728, 36, 32, 8, 128, 151_936, True),
    "0.6B": Shape(1024, 3072, 28, 16, 8, 128, 151_936, True, _rows(64, 8, 64)),
    "8B": Shape(4096, 12_288, 36, 32, 8, 128, 151_936, False, _rows(32, 2, 64)),
    "tiny": Shape(32, 64, 3, 4, 2, 8, 3000, True, _rows(4, 1, 8)),
}
"""A workload that is named here has that model, and the rows of tools-sft."""


def likeness(completions: list[Any], solution: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A graded reward. Its noise keeps equal completions apart, so that no group is ever skipped."""
    noise = random.Random(str(completion_ids))
    pairs = zip(completions, solution, strict=True)
    return [SequenceMatcher(None, made[0]["content"], wanted).ratio() + noise.random() / 100 for made, wanted in pairs]


def prepare(task: Task, _: Turns, compiled: bool | str) -> list[int]:
    """Writes the task's rows, our recipe and the peers' inputs. Returns the operations that each SFT update needs."""
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig

    from benchmarks import ours

    _write_recipe(task, {"max_steps": STEPS}, {"compile": compiled})
    given, model = ours.inputs(task), task.model
    if model == MODEL:
        model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    if task.workload == "sampling":  # groups, as in GRPO, and equally many tokens whatever a side draws
        prompts = given["prompts"][: task.rows // GENERATIONS]
        given = {"prompts": [prompt for prompt in prompts for _ in range(GENERATIONS)], "stop_ids": []}
    task.inputs.write_text(json.dumps(given | {"model": model}))
    if task.workload in SHAPES or not task.workload.endswith("-sft"):
        return []
    return [needed_operations(AutoConfig.from_pretrained(model), update) for update in given["updates"]]


def needed_operations(config: Any, sequences: list[tuple[list[int], list[int]]]) -> int:
    """Forward and backward, for one tree of the whole update. Nothing masked, repeated or recomputed counts."""
    nodes: dict[tuple[int, int], int] = {}
    targets, pairs = set(), 0
    for ids, trained in sequences:
        path = [-1]
        for seen, token in enumerate(ids[:-1], 1):
            if (path[-1], token) not in nodes:
                pairs += seen
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        targets |= {path[place] for place in trained}
    hidden, queries = config.hidden_size, config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    widths = 2 * [queries, keys] + 3 * [config.intermediate_size]
    per_node = sum(4 * hidden * width + 6 * RANK * (hidden + width) for width in widths)
    per_layer = per_node * len(nodes) + 12 * queries * pairs
    return int(config.num_hidden_layers * per_layer + 4 * hidden * config.vocab_size * len(targets))


def briefly_tuned(*_: object) -> str:
    """A model that writes a call and stops, so that completions have realistic and unequal lengths."""
    from benchmarks import ours

    folder = KEPT / hashlib.sha256(rows_text("tools-sft").encode()).hexdigest()[:16]
    if not (folder / "merged").exists():
        task = Task("tools-sft", MODEL, str(folder), "cpu", rows=4, turns=0)
        _write_recipe(task, {"max_steps": 12, "learning_rate": 2e-3}, {"compile": False})
        ours.train_and_merge(task.recipe, folder / "merged")
    return str(folder / "merged")


def random_model(task: Task, _: Turns, shape: str, layers: int | None = None) -> None:
    """Speed does not depend on the weights. The tokenizer is made here too, so nothing is downloaded."""
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    core = ByteLevelBPETokenizer()
    texts = [rows_text(name) for name in ("tools-sft", "math-sft", "long-sft")]
    special = ["<|pad|>", "<|im_end|>", "<|im_start|>"]
    core.train_from_iterator(texts, vocab_size=3000, special_tokens=special, show_progress=False)
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    ends = {"pad_token": special[0], "eos_token": special[1]}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, chat_template=template, **ends)
    tokenizer.save_pretrained(task.model)

    sizes = {name: size for name, size in vars(SHAPES[shape]).items() if isinstance(size, int)}
    sizes |= SHAPES[shape].others | ({"num_hidden_layers": layers} if layers else {})
    config = AutoConfig.for_model(**sizes, pad_token_id=0, eos_token_id=1)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    weights = {}
    for name, weight in model.named_parameters():  # the device draws far quicker, and holds only one at a time
        drawn = torch.empty_like(weight, device=task.device)
        weights[name] = (drawn.fill_(1) if "norm" in name else drawn.normal_(std=config.initializer_range)).cpu()
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    model.save_pretrained(task.model, max_shard_size="4GB")


def _write_recipe(task: Task, training: Facts, runtime: Facts) -> None:
    has_answers, rows = task.workload.endswith(("-sft", "-dpo")), task.recipe.with_name("rows.jsonl")
    training = training | {"global_batch_size": task.rows, "bf16": task.bf16, "use_cpu": task.device == "cpu"}
    recipe: Facts = {
        "model": {"name": MODEL, "allow_download": True} if task.model == MODEL else task.model,
        "dataset": str(rows),
        "data": {"duplicates": "keep"},
        "output_dir": "run",
        "lora": {"r": RANK, "alpha": ALPHA},
        "training": training,
        "runtime": runtime,
    }
    if task.workload.endswith("-dpo"):
        recipe["method"] = "dpo"
    elif not has_answers:
        training |= {"num_generations": GENERATIONS, "max_completion_length": COMPLETION_TOKENS}
        recipe |= {"method": "grpo", "rewards": [f"{__file__}:likeness"]}
    rows.parent.mkdir(parents=True, exist_ok=True)
    rows.write_text(rows_text(task.workload if has_answers else "tools-grpo"), encoding="utf-8")
    task.recipe.write_text(json.dumps(recipe))


def rows_source(workload: str) -> str:
    needed = [FIXED_FILES, PAIRS_FILE] if workload.endswith("-dpo") else [FIXED_FILES]
    return "fixed rows" if all(map(Path.exists, needed)) and workload != "long-sft" else "generated rows"


def rows_text(name: str) -> str:
    """The fixed workload if it lies beside the checkout, and else generated rows of the same shape."""
    name = "tools-sft" if name in SHAPES else name
    if (fixed := FIXED_FILES / f"{name}.jsonl").exists():
        return fixed.read_text(encoding="utf-8")
    if name == "remarks-dpo" and PAIRS_FILE.exists():
        return PAIRS_FILE.read_text(encoding="utf-8")
    if name == "tools-dpo":  # the same pairs, behind the tool prompt
        system = json.loads(rows_text("tools-sft").partition("\n")[0])["prompt"][0]
        pairs = map(json.loads, rows_text("remarks-dpo").splitlines())
        return "".join(json.dumps(pair | {"prompt": [system, *pair["prompt"]]}) + "\n" for pair in pairs)
    draw = random.Random(name)

    def words(least: int, most: int) -> str:
        return " ".join(draw.choices(_WORDS, k=draw.randint(least, most)))

    def long_row() -> Facts:
        """A word after a space is one token, and the template and the stop token make it 4,000."""
        return {"prompt": " " + words(991, 991), "completion": " " + words(3000, 3000)}

    def chat_row() -> Facts:
        if name == "remarks-dpo":
            answers = {side: [{"role": "assistant", "content": words(4, 16)}] for side in ("chosen", "rejected")}
            return {"prompt": [{"role": "user", "content": words(25, 60)}], **answers}
        if name == "math-sft":
            prompt, answer = [{"role": "user", "content": words(30, 90)}], words(50, 190)
        else:
            request = words(7, 14)
            values = request.split()[: draw.randint(2, 4)]
            arguments = dict(zip(("first", "second", "third", "fourth"), values, strict=False))
            system = "Answer with one JSON tool call. " + " ".join(_WORDS * 16)[:1700]
            prompt = [{"role": "system", "content": system}, {"role": "user", "content": request}]
            answer = json.dumps({"name": "note_the_words", "arguments": arguments})
        if name == "tools-grpo":
            return {"prompt": prompt, "solution": answer}
        return {"prompt": prompt, "completion": [{"role": "assistant", "content": answer}]}

    rows = [long_row() for _ in range(32)] if name == "long-sft" else [chat_row() for _ in range(256)]
    return "".join(json.dumps(row) + "\n" for row in rows)
