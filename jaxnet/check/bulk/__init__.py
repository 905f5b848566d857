"""Checking whole arrays where they lie, in a number of calls that does not grow with them."""
