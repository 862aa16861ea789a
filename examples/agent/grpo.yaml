# GRPO from the warmed-up run, on word problems. The reward is 1 if the last turn has the right number, and otherwise 0.
# The run warns that most early episodes are cut off: after a failed call, the model only repeats the error.
method: grpo
model: ./runs/warm-up
dataset: data/train.jsonl
output_dir: runs/grpo
tools: [calculator.py:calculate]
rewards: [number]
lora: {r: 16, alpha: 32}
training:
  max_steps: 40
  global_batch_size: 48
  num_generations: 8
  max_completion_length: 80
  max_tool_calling_iterations: 1
  learning_rate: 3e-4
evaluation: {dataset: data/dev.jsonl, every_steps: 20}
