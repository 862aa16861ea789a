# Just enough SFT that the model answers with a tool's name. Run intents.py first.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  allow_download: true
dataset: intents-train.jsonl
data:
  system: "Name the tool: add_to_playlist, book_restaurant, get_weather, play_music, rate_book, search_creative_work or search_screening_event."
output_dir: runs/warm-up
lora: {r: 16, alpha: 32}
training: {max_steps: 6, global_batch_size: 8, learning_rate: 1e-3}
