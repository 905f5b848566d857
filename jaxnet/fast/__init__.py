"""Faster ways to the same gradients on a CPU or a GPU, each tested against the plain rules."""
