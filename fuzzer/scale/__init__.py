"""Grows graphs, counts the compiler's work and stack depth on them, and reports what grows too fast."""
