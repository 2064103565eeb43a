"""What runs a model: one narrow interface, and its implementations."""
