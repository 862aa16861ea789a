"""Train language models in runs that you can kill, resume and prove."""
