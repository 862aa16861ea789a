"""An ordinary TRL script on synthetic sums, and one line of Sealrun. Stop it at any time, and run it again."""

import argparse
import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # it is read on import

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import sealrun

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="runs/callback")
parser.add_argument("--steps", type=int, default=20)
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

sealrun.SealCallback(trainer)

trainer.train()
trainer.save_model()
