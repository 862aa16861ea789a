# A voice that says the ten digits, trained from nothing on one CPU core.
# Put recordings of one speaker in digits/, with train.jsonl and test.jsonl beside them, whose rows are like
#   {"audio": "7_jackson_12.wav", "text": "seven"}
# docs/benchmarks.md has the result on the Free Spoken Digit Dataset.
method: speech
model:
  config:
    model_type: llama
    vocab_size: 49152
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 2
    num_attention_heads: 4
    tie_word_embeddings: true
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  allow_download: true
speech:
  codec: {name: kyutai/mimi, allow_download: true}
stages:
  - {name: all, tier: broad, dataset: digits/train.jsonl, epochs: 8}
  - {name: half, tier: narrow, dataset: digits/train.jsonl, max_rows: 240, epochs: 8}
  - {name: few, tier: narrow, dataset: digits/train.jsonl, max_rows: 120, epochs: 16}
output_dir: runs/digits
training:
  global_batch_size: 16
  parameter_groups:
    backbone: {learning_rate: 2e-3}
    talker: {learning_rate: 4e-3}
  warmup_steps: 20
  min_lr_rate: 0.05
evaluation: {dataset: digits/test.jsonl, every_steps: 100}
