"""The sentence head, which NENE and QA share: it selects evidence from the encoder's states.

`candidates.py` says what it chooses among, and `network.py` holds its layers. `training.py` has its
labels and its loss, and `selection.py` uses it to predict.
"""
