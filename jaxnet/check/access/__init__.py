"""Reaching a user's function and its rule, as maps between vectors."""
