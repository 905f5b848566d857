"""Measuring slopes by finite differences."""
