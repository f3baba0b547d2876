"""Tasks: records to examples, the loss, how to predict and what to score."""
