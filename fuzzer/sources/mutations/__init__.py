"""The edits that the mutator makes. Each is a function of a `Subject`, and gives a candidate or None."""
