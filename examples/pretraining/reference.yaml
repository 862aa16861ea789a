# The experiment of github.com/WangZesen/tiny-llm: four workers train a Llama of 20,403,520 parameters on English C4.
# The tokenizer, the topology and the choice of training shards are this example's own.
schema_version: 1
method: pretrain
model:
  tokenizer: TinyLlama/TinyLlama_v1.1     # Llama 2's 32,000 tokens
  allow_download: true
  config:
    model_type: llama
    num_hidden_layers: 8
    hidden_size: 320
    num_attention_heads: 5
    intermediate_size: 896
    vocab_size: 32000
    max_position_embeddings: 1024
    tie_word_embeddings: true
dataset: {hub: allenai/c4, files: "en/c4-train.0000[0-2]-of-01024.json.gz", allow_download: true}
evaluation:
  dataset: {hub: allenai/c4, files: "en/c4-validation.*.json.gz", allow_download: true}
output_dir: runs/reference
training:
  max_tokens: 408068096
  global_batch_size: 128                  # 4 workers × 32 windows × 1,024 tokens
  learning_rate: 0.008
  adam_beta1: 0.95
  adam_beta2: 0.99
  weight_decay: 0.1
  warmup_steps: 0.05
  lr_scheduler_type: cosine
  min_lr_rate: 0.1
  max_grad_norm: 1.0
  logging_steps: 20
  bf16: true
decentralized: {num_models: 4, topology: one_peer_exponential, scheme: awc}
runtime: {max_tokens_per_pass: 131072}    # all four workers in one batched pass; lower it on a small GPU
slurm: {gpus_per_node: 1, time: "2:00:00"}
