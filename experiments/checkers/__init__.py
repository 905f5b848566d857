"""Gradient checkers scored on pairs of right and wrong rules: `make bench-check`."""
