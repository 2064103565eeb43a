"""From settings to an engine that is ready to serve."""
