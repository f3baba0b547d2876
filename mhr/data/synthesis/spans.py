"""The names, dates and numbers of an English sentence, by rules of capitals and digits."""

from collections.abc import Iterator

import regex

from mhr.data.english import FUNCTION_WORDS, PREPOSITIONS

MAX_NAME_WORDS = 8

_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = rf"(?:{_DAY} {_MONTH}|{_MONTH} {_DAY})(?:,? \d{{4}})?|{_MONTH},? \d{{4}}"
_NUMBER = r"[$£€]?\d+(?:[.,]\d+)*(?:%|s|st|nd|rd|th| (?:thousand|million|billion|percent))?"
_CAPITAL = r"(?:(?:\p{Lu}\.)+|(?:St|Mt|Dr|Mr|Mrs|Jr|Sr)\.|\p{Lu}\w*(?:(?:[-&]|['’](?!s\b))\w+)*)"
_JOINT = r"(?:['’]s)? (?:(?:of the|of|the|for|de la|de|del|da|di|du|la|le|van|von|der|&) )?"
_SPAN = regex.compile(
    rf"(?<![\w.,/:-])(?:{_DATE}|{_NUMBER})(?![\w/-]|[.,:]\d)"
    rf"|(?<![\w'’-])(?P<name>{_CAPITAL}(?:{_JOINT}(?!{_DATE}){_CAPITAL})*)"
)
_NO_NAME = regex.compile(rf"{_MONTH}|\w\.?")
_OPENING_WORD = regex.compile(
    rf"\w+(?:ed|ing|ly)\b|\S+ (?:{'|'.join(PREPOSITIONS.split())}|an?|the)\b"
)


def spans(sentence: str) -> Iterator[str]:
    """
    >>> list(spans("In Paris, an American hired Joan of Arc on 2 May 1990 for $3.5 million."))
    ['Paris', 'Joan of Arc', '2 May 1990', '$3.5 million']
    """
    at = 0
    while found := _SPAN.search(sentence, at):
        text, at = found[0], found.end()
        first, *rest = text.split()
        opens = not any(map(str.isalnum, sentence[: found.start()]))
        if not found["name"]:
            yield text
        elif opens and first.lower() in FUNCTION_WORDS and (first != "The" or not rest):
            at = found.start() + len(first)  # Its capital is the sentence's.
        elif rest:
            if len(rest) < MAX_NAME_WORDS:
                yield text
        elif not (
            text.lower() in FUNCTION_WORDS
            or _NO_NAME.fullmatch(text)
            or (opens and _OPENING_WORD.match(sentence, found.start()))  # "Born in", "Founded"
            or sentence.endswith((" a ", " an "), 0, found.start())  # "an American film"
        ):
            yield text
