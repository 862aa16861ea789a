"""The one way to load a model, its adapters, speech models and export."""
