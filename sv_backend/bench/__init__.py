"""Benchmarks: arms interleaved on one set of loaded models."""
