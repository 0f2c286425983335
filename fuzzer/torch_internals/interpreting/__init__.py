"""Runs the Triton kernels of `fake-cuda` on CPU tensors, under Triton's interpreter."""
