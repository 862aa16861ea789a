"""All that is tuned, by device: trees, attention, LoRA products, the output head and generation."""
