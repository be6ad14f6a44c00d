"""Hugging Face configs: each family of models is a row of rules."""
