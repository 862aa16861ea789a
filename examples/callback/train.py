"""An ordinary TRL script on synthetic sums, and one call of Sealrun. Stop it at any time, and run it again.

On Slurm: sealrun submit runs/callback --set slurm.time=30 -- examples/callback/train.py
"""

import argparse
import os
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # it is read on import

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

import sealrun

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="runs/callback")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--remote", help="a folder or a bucket for a copy of the run")
parser.add_argument("--seconds", type=float, help="pause within this time")
options = parser.parse_args()

rows = [
    {
        "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
        "completion": [{"role": "assistant", "content": f"{a} + {b} = {a + b}"}],
    }
    for a in range(10)
    for b in range(10)
]
settings = SFTConfig(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    logging_steps=1,
    save_steps=5,
    save_total_limit=2,
    bf16=False,
    pad_to_multiple_of=None,
)
adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05)
trainer = SFTTrainer(options.model, settings, train_dataset=Dataset.from_list(rows), peft_config=adapter)

# The script's own file and its own state. After a resume, both are as they were at the checkpoint.
records, best = Path(options.output, "records.txt"), {"loss": float("inf")}


class Records(TrainerCallback):
    def on_log(self, args, state, control, logs, **others):
        if state.is_world_process_zero and logs.get("loss", best["loss"]) < best["loss"]:
            best["loss"] = logs["loss"]
            with records.open("a") as file:
                print(f"step {state.global_step}: the lowest loss so far, {best['loss']:.4f}", file=file)


trainer.add_callback(Records())
sealrun.SealCallback(
    trainer, remote=options.remote, max_invocation_seconds=options.seconds, appends=[records], state=best
)

trainer.train()
trainer.save_model()
