"""A speech model: a codec, a language model as the backbone, and a talker."""
