"""Processes that run jobs under time and memory limits."""
