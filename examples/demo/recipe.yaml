# demo.py copies this file to runs/demo, and writes the rows and the tools beside it.
schema_version: 1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  allow_download: true
dataset: train.jsonl
output_dir: run
data: {tools: tools.json}
lora: {r: 16, alpha: 32}
training:
  num_train_epochs: 1
  global_batch_size: 8
  learning_rate: 1.5e-3
checkpoint: {every_steps: 10}
