"""Makes programs that a pattern matches."""
