"""Files, hub datasets and the generated world in; one typed record out. No JAX."""
