"""Compares the compiled calls of a running program with eager."""
