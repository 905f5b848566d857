"""The way from what the user passed as data to the batches of compiled code."""
