"""The protocols of layers and losses, and nothing that uses them."""
