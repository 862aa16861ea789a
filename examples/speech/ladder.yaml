# The full-size ladder: Qwen3-0.6B with a one-block talker, through ten datasets, on 32 nodes of 4 GPUs.
# It has not been trained at this size. `python stand_in.py FOLDER` makes a copy that a laptop can rehearse.
method: speech
model: {name: Qwen/Qwen3-0.6B, allow_download: true}
speech:
  codec: {name: kyutai/mimi, codebooks: 12, allow_download: true}
  talker: {hidden_size: 2560, intermediate_size: 9728, num_hidden_layers: 1}
  prompt: [language, timing]
stages:
  - {name: web-a, tier: broad, dataset: data/web-a/*.jsonl, epochs: 1}
  - {name: web-b, tier: broad, dataset: data/web-b/*.jsonl, epochs: 1}
  - {name: podcasts, tier: broad, dataset: data/podcasts/*.jsonl, epochs: 1}
  - {name: audiobooks, tier: filtered, dataset: data/audiobooks/*.jsonl, epochs: 1}
  - {name: languages, tier: filtered, dataset: data/languages/*.jsonl, epochs: 1}
  - {name: dialogue, tier: filtered, dataset: data/dialogue/*.jsonl, epochs: 1}
  - {name: expressive, tier: clean, dataset: data/expressive/*.jsonl, epochs: 2}
  - {name: acted, tier: clean, dataset: data/acted/*.jsonl, epochs: 2}
  - {name: studio, tier: best, dataset: data/studio/*.jsonl, epochs: 2}
  - {name: finest, tier: best, dataset: data/finest/*.jsonl, epochs: 3}
output_dir: runs/voice
training:
  per_device_train_batch_size: 32   # × 32 nodes × 4 GPUs = 4,096 an update
  parameter_groups:
    backbone: {learning_rate: 8e-5}
    talker: {learning_rate: 2.4e-4}
  warmup_steps: 600
  lr_scheduler_type: cosine
  min_lr_rate: 0.05
  bf16: true
checkpoint: {every_seconds: 3600}
runtime:
  max_tokens_per_pass: 12000
  max_examples_per_pass: 16
  gradient_dtype: bfloat16
  max_invocation_seconds: 40000
  require_go: true
slurm: {nodes: 32, gpus_per_node: 4, time: "11:20:00"}
