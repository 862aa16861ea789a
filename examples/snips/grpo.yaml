# GRPO from the warmed-up run, with a reward of 1 for the right tool and 0 for anything else.
method: grpo
model: ./runs/warm-up
dataset: intents-train.jsonl
data:
  system: "Name the tool: add_to_playlist, book_restaurant, get_weather, play_music, rate_book, search_creative_work or search_screening_event."
output_dir: runs/grpo
rewards: [exact]
lora: {r: 16, alpha: 32}
training:
  max_steps: 70
  global_batch_size: 96
  num_generations: 8
  max_completion_length: 8
  learning_rate: 1.5e-4
  beta: 0.2    # keeps the rarer tools in the samples: one that is never tried cannot be learnt
