"""Deciding verdicts from the witnesses."""
