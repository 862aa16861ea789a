schema_version: 1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  allow_download: true
dataset: train.jsonl
output_dir: run           # it can vanish with the container: Determined's checkpoints bring it back
training:
  num_train_epochs: 10
  global_batch_size: 4
  learning_rate: 1e-3
lora: {r: 16, alpha: 32}
evaluation: {split: 0.2, every_steps: 10}
checkpoint: {every_steps: 10}
