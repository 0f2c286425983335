"""The regression corpus: one minimized case for each known fault, with where it was seen."""
