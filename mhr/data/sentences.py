"""Sentence splitting, for text that does not come split."""

import sentencex


def split_sentences(text: str) -> list[str]:
    """The text's sentences, stripped and none blank, by English rules and any script's stops."""
    return [sentence for piece in sentencex.segment("en", text) if (sentence := piece.strip())]
