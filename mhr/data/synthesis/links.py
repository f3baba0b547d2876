"""Which paragraphs mention the title of which, in one pass over the text."""

from array import array
from collections import Counter

import numpy as np

from mhr.data.synthesis.documents import Documents
from mhr.data.titles import Titles

MAX_LINKS = 8
"""Out of a paragraph, and into one, so that "United States" is not every second bridge."""


def find_links(documents: Documents, rng: np.random.Generator) -> np.ndarray:
    """[links, 3] in random order: a paragraph, its sentence with the mention, and the paragraph
    that it leads to. A title's paragraphs take its links in turn, from the first."""
    titles, links, taken = Titles(documents.by_title), array("I"), Counter[str]()
    for source in map(int, rng.permutation(len(documents))):  # No part of the corpus gets the hubs.
        mentioned = titles.mentioned(documents[source])
        free = [t for t in mentioned if taken[t] < MAX_LINKS * len(documents.by_title[t])]
        for title in free[:MAX_LINKS]:
            targets = documents.by_title[title]
            links.extend((source, mentioned[title], targets[taken[title] % len(targets)]))
            taken[title] += 1
    return rng.permutation(np.array(links, np.uint32).reshape(-1, 3))
