"""Faster ways to the same gradients on a CPU. Each is tested against the plain rules."""
