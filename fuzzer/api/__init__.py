"""The functions that `fuzzer` exports for use in tests."""
