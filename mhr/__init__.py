"""Multi-hop reasoning with T5 and BART in JAX."""

__version__ = "0.1.0"
