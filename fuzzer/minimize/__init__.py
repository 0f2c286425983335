"""Shrinks a failing case."""
