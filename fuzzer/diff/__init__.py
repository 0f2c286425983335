"""Reviews a change to torch: the same cases run before and after it."""
