"""Compiled code that is reused when it is safe, and freed when it is not reused."""
