"""Stands between a user's program and the compiler."""
