"""From checkpoints to a folder of engines."""
