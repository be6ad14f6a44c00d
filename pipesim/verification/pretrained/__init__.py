"""Real checkpoints of the GPT-2 and Llama families, in the numpy transformer."""
