"""Times the CUDA path at real model shapes, with no network and no checkpoints."""
