"""Traced programs: all that jaxnet assumes of JAX's insides, and the store of compiled code."""
