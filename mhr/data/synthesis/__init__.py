"""From paragraphs with no labels to the linked pairs and answers that questions are written for."""
