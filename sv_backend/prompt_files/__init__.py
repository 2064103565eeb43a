"""Reads the prompts of `--prompts FILE`."""
