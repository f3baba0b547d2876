"""What a model is taught and asked: records to examples, predictions and scores."""
