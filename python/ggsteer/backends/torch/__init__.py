"""A transformers checkpoint in PyTorch."""
