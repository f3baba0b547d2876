"""The English words that name nothing."""

PREPOSITIONS = (
    "about above according across after against along alongside amid among around as at before "
    "behind below beside besides between beyond by despite due during except for from in inside "
    "into like near of off on outside over prior since through throughout to toward towards under "
    "unlike until upon via with within without"
)
_OTHERS = (
    "a an the this that these those each every all any both some such several many much most more "
    "few other others another no not one two three four five first second last next i you he she "
    "it we they me him her us them my your his its our their there here and or but nor so yet if "
    "because although though while whereas however also thus then later now today once still "
    "together meanwhile is are was were be been being has have had do does did s"
)
QUESTION_WORDS = frozenset(("who", "whom", "whose", "what", "which", "when", "where", "why", "how"))
FUNCTION_WORDS = frozenset(f"{PREPOSITIONS} {_OTHERS}".split()) | QUESTION_WORDS
