"""Scorers, which are also the rewards, and paired statistics."""
