"""What people read: repro scripts, issue texts, summaries and merged reports."""
