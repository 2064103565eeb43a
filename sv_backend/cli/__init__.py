"""The `sv` command. Nothing here may import torch at the top of a module."""
