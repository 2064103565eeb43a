"""The Triton model, and a launcher for the server."""
