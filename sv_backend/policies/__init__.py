"""Policies decide how much to draft, and how much of it the target verifies."""
