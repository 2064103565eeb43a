"""The PyTorch runtime: transformers' own model classes over our paged cache."""
