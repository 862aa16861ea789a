# Just enough SFT that the model makes a call and repeats its result. It sees only bare sums. Run prepare.py first.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  allow_download: true
dataset: data/warm-up.jsonl
data: {tools: data/tools.json}
output_dir: runs/warm-up
lora: {r: 16, alpha: 32}
training: {max_steps: 24, global_batch_size: 4, learning_rate: 2e-3}
