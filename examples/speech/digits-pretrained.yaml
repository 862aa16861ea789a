# The data of digits.yaml, with a pretrained language model as the backbone.
method: speech
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, allow_download: true}
speech:
  codec: {name: kyutai/mimi, allow_download: true}
  talker: {hidden_size: 256}
dataset: digits/train.jsonl
output_dir: runs/digits-pretrained
training:
  max_steps: 30
  global_batch_size: 8
  parameter_groups:
    backbone: {learning_rate: 2e-4}
    talker: {learning_rate: 2e-3}
  lr_scheduler_type: cosine
  warmup_steps: 3
  min_lr_rate: 0.05
evaluation: {dataset: digits/test.jsonl, every_steps: 10}
checkpoint: {keep: 0}
