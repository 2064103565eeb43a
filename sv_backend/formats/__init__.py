"""The files that users keep, and their versions."""
