"""Text in, text out: the engine behind `LLM` and behind Triton."""
