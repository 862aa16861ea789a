"""A run's life: lock, restore, signals, deadlines, seals and the result. It knows no tensors."""
