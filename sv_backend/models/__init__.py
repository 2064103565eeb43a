"""Hugging Face checkpoints, as transformers' own model classes."""
