"""The case: one program with its inputs and compiler settings, as plain data."""
