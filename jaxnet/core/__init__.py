"""The protocols of layers, containers and losses, and what works through them alone."""
