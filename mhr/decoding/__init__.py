"""Greedy search, beam search and sampling in compiled loops."""
