"""Takes a case through the compiler."""
