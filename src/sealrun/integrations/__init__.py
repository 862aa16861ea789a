"""The TRL engine, and seals for anybody's transformers Trainer."""
