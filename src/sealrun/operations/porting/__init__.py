"""`init --from`: turns a configuration of TRL, Axolotl or LLaMA-Factory into a recipe."""
