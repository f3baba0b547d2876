"""Evaluation, sweeps and reports."""
