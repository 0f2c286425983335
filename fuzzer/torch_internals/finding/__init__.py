"""Finds the passes, patterns and settings that the installed torch has."""
