schema_version: 1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  allow_download: true
dataset: first.jsonl
data: {tools: tools.json}
training: {num_train_epochs: 1, global_batch_size: 8, learning_rate: 2e-3, warmup_steps: 3}
lora: {r: 16, alpha: 32}
checkpoint: {every_steps: 20, keep: 1}
