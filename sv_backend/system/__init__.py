"""The process's surroundings: files, logs, the terminal and scratch folders."""
