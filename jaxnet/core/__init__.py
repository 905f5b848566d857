"""The protocols of layers, containers and losses, and what works through them alone."""

from jaxnet.core.autodiff import AutodiffLayer
from jaxnet.core.container import Container
from jaxnet.core.summary import Summary, summary

__all__ = ["AutodiffLayer", "Container", "Summary", "summary"]
