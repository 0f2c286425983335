"""Watches passes at work: what each changed, whether that was right, and what it cost."""
