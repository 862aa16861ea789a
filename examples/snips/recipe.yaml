# Tool calling on SNIPS. Put train.jsonl, dev.jsonl, test.jsonl and tools.json in data/: docs/training.md gives their form.
schema_version: 1
method: sft
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  allow_download: true
dataset: data/train.jsonl
data: {tools: data/tools.json}
output_dir: runs/snips
lora: {r: 16, alpha: 32}
training:
  max_steps: 260
  global_batch_size: 16
  learning_rate: 2e-3
  warmup_steps: 5
checkpoint: {every_steps: 10}
