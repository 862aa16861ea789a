"""Held-out loss, and scoring a model's answers."""
