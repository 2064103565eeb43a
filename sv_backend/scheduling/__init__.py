"""Who runs in each step, and in which cache blocks. NumPy only."""
