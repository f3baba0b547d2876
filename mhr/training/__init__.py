"""Batches, the step, checkpoints and the loop. Nothing here knows which task it runs."""
