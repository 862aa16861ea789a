# Four workers train a byte-level Llama of 117,120 parameters on a megabyte of text, on one CPU core.
schema_version: 1
method: pretrain
model:
  tokenizer: ./bytes
  config:
    model_type: llama
    num_hidden_layers: 2
    hidden_size: 64
    num_attention_heads: 2
    intermediate_size: 176
    vocab_size: 257
    max_position_embeddings: 64
    tie_word_embeddings: true
dataset: data/shakespeare.txt   # data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn, or any text
evaluation: {split: 0.05}
output_dir: runs/small
training:
  max_tokens: 524288            # 256 updates
  global_batch_size: 32         # 4 workers × 8 windows × 64 tokens
  learning_rate: 0.002
  adam_beta2: 0.99
  weight_decay: 0.1
  warmup_steps: 0.05
  lr_scheduler_type: cosine
  min_lr_rate: 0.1
  max_grad_norm: 1.0            # each worker clips its own gradient
  logging_steps: 10
decentralized: {num_models: 4, topology: one_peer_exponential, scheme: awc}
runtime: {max_tokens_per_pass: 2048}   # all four workers in one batched pass
