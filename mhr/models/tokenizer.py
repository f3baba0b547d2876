"""A model's own tokenizer, made to keep every character of a user's text."""

import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence

import tokenizers

SCHEME = "bar-1"
"""The name under which runs and exports record the escape below. docs/models.md defines it."""

_SHORT = dict(zip("|<\\^{}~`", "|[/*()-'", strict=True))
_LONG = {code: character for character, code in _SHORT.items()}
_ESCAPED = re.compile(rf"\|(?:([{re.escape(''.join(_LONG))}])|([0-9]{{1,7}});)")


class _Spellings(dict[int, str]):
    """For `str.translate`: how each character is written in pieces that the vocabulary has."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend

    def _survives(self, character: str) -> bool:
        text = f"q{character}q"
        return character != "|" and self._backend.decode(self._backend.encode(text).ids) == text

    def __missing__(self, point: int) -> str:
        character = chr(point)
        parts = unicodedata.normalize("NFD", character)
        if character.isspace():
            spelling = " "
        elif self._survives(character):
            spelling = character
        elif len(parts) > 1 and self._survives(parts[0]):  # The letter, then its accents.
            spelling = parts.translate(self)
        else:
            spelling = "|" + _SHORT.get(character, f"{point};")
        self[point] = spelling
        return spelling


def _unescape(match: re.Match[str]) -> str:
    if match[1]:
        return _LONG[match[1]]
    point = int(match[2])
    return match[0] if 0xD800 <= point <= 0xDFFF or point > sys.maxunicode else chr(point)


class Tokenizer:
    """With `stock`, it is exactly the published tokenizer. Otherwise "</s>" in a text is text,
    and what T5's vocabulary lacks, such as "{" or "ñ", is escaped and restored."""

    def __init__(self, definition: str, stock: bool = False) -> None:
        self.definition = definition  # The text of a tokenizer.json.
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = not stock
        lossy = isinstance(self._backend.model, tokenizers.models.Unigram)
        self.escape = SCHEME if lossy and not stock else None
        self._spellings = _Spellings(self._backend)
        self._stock = stock
        *self.begin, self.end = self._backend.encode("").ids  # BART's <s>, and </s>.

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        """Without the tokens that begin and end a sequence."""
        texts = [text if isinstance(text, Verbatim) else self._spell(text) for text in texts]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts = self._backend.decode_batch(list(sequences))
        if self.escape:
            texts = [unicodedata.normalize("NFC", _ESCAPED.sub(_unescape, t)) for t in texts]
        return texts if self._stock else [text.strip() for text in texts]

    def _spell(self, text: str) -> str:
        if not self.escape:
            return text
        return unicodedata.normalize("NFC", text).translate(self._spellings).strip()


class Verbatim(str):
    """Text that is never escaped, such as UnifiedQA's separator, which was trained as <unk>."""
