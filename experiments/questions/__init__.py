"""One script per question. Each prints its numbers and draws one figure."""
