"""A differential fuzzer for PyTorch Inductor's fusion passes."""
