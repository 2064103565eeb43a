"""Runs a model on the requests of one step."""
