"""The world's relations, and the ways to say each. "{}" stands for the subject."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Relation:
    statements: tuple[str, ...]  # Of the subject, then the objects.
    questions: tuple[str, ...]
    descriptions: tuple[str, ...] = ()  # Of an object, without an article.
    predicates: tuple[str, ...] = ()  # Of a subject. An object, "first" or "before 1900" follows.


RELATIONS = {
    "employs": Relation(
        ("{0} employs {1}.", "{1} work for {0}.", "The staff of {0} are {1}."),
        ("Who works for {}?", "Which people does {} employ?", "Who are the employees of {}?"),
        descriptions=("employee of {}", "person who works for {}"),
    ),
    "publishes": Relation(
        ("{0} published {1}.", "{1} are books from {0}.", "{0} printed {1}."),
        ("Which books did {} publish?", "What did {} print?", "What are the books from {}?"),
        descriptions=("book published by {}", "book from {}"),
    ),
    "contains": Relation(
        ("The cities of {0} are {1}.", "{1} are cities in {0}.", "{0} contains {1}."),
        ("Which cities are in {}?", "What are the cities of {}?", "Which cities does {} contain?"),
        descriptions=("city in {}", "city of {}"),
    ),
    "based_in": Relation(
        ("{0} is based in {1}.", "{0} has its office in {1}.", "{1} is the home of {0}."),
        ("Where is {} based?", "In which city is the office of {}?"),
        descriptions=("city where {} is based", "home city of {}"),
    ),
    "speaks": Relation(
        ("People in {0} speak {1}.", "{0} is a land that speaks {1}."),
        ("What do people speak in {}?", "Which languages are spoken in {}?"),
    ),
    "born_in": Relation(
        ("{0} was born in {1}.", "{0} is a native of {1}.", "{1} is the birthplace of {0}."),
        ("Where was {} born?", "What is the birthplace of {}?", "In which city was {} born?"),
        descriptions=("birthplace of {}", "city where {} was born"),
        predicates=("was born in", "is a native of"),
    ),
    "written_by": Relation(
        ("{0} was written by {1}.", "{1} wrote {0}.", "{0} is a novel by {1}."),
        ("Who wrote {}?", "Who is the author of {}?"),
        descriptions=("author of {}", "person who wrote {}"),
        predicates=("was written by", "is a novel by"),
    ),
    "lies_on": Relation(
        ("{0} lies on the river {1}.", "The river {1} runs through {0}."),
        ("Which river runs through {}?", "On which river does {} lie?"),
        predicates=("lies on the river", "is on the river"),
    ),
    "birth_year": Relation(
        ("{0} was born in {1}.", "The birth year of {0} is {1}."),
        ("When was {} born?", "In what year was {} born?", "What is the birth year of {}?"),
        predicates=("was born",),
    ),
    "release_year": Relation(
        ("{0} came out in {1}.", "{0} was released in {1}."),
        ("When did {} come out?", "In what year was {} released?"),
        predicates=("came out", "was released"),
    ),
    "founding_year": Relation(
        ("{0} was founded in {1}.", "{0} dates from {1}."),
        ("When was {} founded?", "In what year was {} established?"),
        predicates=("was founded", "was established"),
    ),
}
