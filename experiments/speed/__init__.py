"""Training and checking raced against their peers: `make bench`."""
