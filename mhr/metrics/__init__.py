"""Scores as pure functions of predictions and references. No JAX."""
