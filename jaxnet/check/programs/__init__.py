"""Reading, running and rewriting traced programs."""
