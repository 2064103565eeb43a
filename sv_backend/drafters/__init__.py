"""Drafters propose the tokens that the target verifies."""
