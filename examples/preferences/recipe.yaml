# DPO on short remarks that could follow an assistant's reply. Put the pairs in train.jsonl, in any shape of docs/preferences.md.
# Ours were 3,000 pairs of one good and one bad remark from ACCENTOR (Sun et al. 2021, CC BY-SA 4.0), whose crowd annotators judged them.
schema_version: 1
method: dpo
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  allow_download: true
dataset: train.jsonl
output_dir: runs/dpo
lora: {r: 16, alpha: 32}
training:
  num_train_epochs: 1
  global_batch_size: 16
  learning_rate: 3e-4
  warmup_steps: 0.05
evaluation:
  split: 0.1
  every_steps: 60
