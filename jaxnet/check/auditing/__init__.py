"""Finding the calls of hand-written rules in a program, and checking each alone."""
