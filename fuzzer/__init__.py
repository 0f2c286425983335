"""A differential fuzzer for PyTorch Inductor's fusion passes."""

__version__ = "0.1.0"
