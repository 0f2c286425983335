"""Runs one case on both sides and asks the oracles."""
