"""Schedules generation, judging and triage, and stores the results."""
