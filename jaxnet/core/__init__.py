"""The protocols of layers and losses, and nothing that uses them."""

__all__: list[str] = []
