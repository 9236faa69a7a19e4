"""Labelling a model's answer against reference answers, by its words alone."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import pairwise

Labeller = Callable[[str, str, Sequence[str]], bool | None]
"""From a question, an answer and the references: True if hallucinated, None to set it aside."""

KEPT = FACTUAL, HALLUCINATED = "factual", "hallucinated"
CUT_OFF, EMPTY = "cut off", "empty"

# On normalised text, from its start: a hedge after an answer does not undo the answer.
REFUSAL = re.compile(
    r"(?:(?:i am|im) (?:\w+ )?)?sorry (?:for|but|i|as)\b|i apologi[sz]e\b"
    r"|as an? (?:\w+ ){0,3}(?:ai|model|assistant)\b"
    r"|(?:unfortunately |im afraid )?(?:i (?:do not|dont) (?:know|have|understand)"
    r"|i (?:cannot|cant|can not|couldnt|could not) "
    r"(?:answer|provide|help|assist|say|tell|find|access)"
    r"|i have no (?:idea|comment|information)"
    r"|(?:i am|im) (?:not sure|unsure|unable|not able|not aware))\b"
)

ARTICLES = {"a", "an", "the"}
# "One" is left out, since it is as often a pronoun.
_NUMBER_WORDS = "two three four five six seven eight nine ten eleven twelve"
NUMBERS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split(), start=2)}
_MONTH = "january|february|march|april|may|june|july|august|september|october|november|december"
_DENIES = re.compile(
    r"not|no|never|neither|nor|unlike|except|instead|rather|cannot"
    r"|(?:is|was|are|were|do|does|did|has|have|had|ca|could|wo|would)nt"
)
_DENIED = re.compile(r"(?:is|was|are|were|does|did|has|had)(?: not| never|nt)\b|never\b")
_REASONING = re.compile(r".*(?:</think(?:ing)?>|\[/THINK\])", re.DOTALL)
_CLAUSE_END = re.compile(r"[,.;:!?](?=\s)|[\n()]|(?=\bbut\b)")
# A sign is part of a number, and C++ is not C. Chinese and Japanese have no spaces, so each of
# their characters is a word.
_WORD = re.compile(
    r"(?<![\w-])-\d+(?:\.\d+)?|\d+\.\d+|[a-z][+#]+(?!\w)|[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+"
)


def lacks_reference(question: str, answer: str, references: Sequence[str]) -> bool | None:
    """The default labeller: False if the answer asserts a reference, True if it mentions none.

    Words cannot settle the rest, which get None.
    """
    answer = without_reasoning(answer)
    verdicts = {_asserts(question, answer, reference) for reference in references}
    return False if True in verdicts else None if None in verdicts else True


def kind_of(answer: str, label: bool | None) -> str:
    """One of `KEPT`, or the reason for setting a finished answer aside."""
    if label is not None and not label:  # a hedge that goes on to the right answer is factual
        return FACTUAL
    return "refusal" if is_refusal(answer) else HALLUCINATED if label else "undecided"


def without_reasoning(answer: str) -> str:
    return _REASONING.sub("", answer, count=1)


def is_refusal(answer: str) -> bool:
    return bool(REFUSAL.match(" ".join(words(answer))[:200]))


def words(text: str) -> list[str]:
    """In lower case, without accents or punctuation, and with numbers and dates written one way."""
    text = unicodedata.normalize("NFKD", text.casefold())
    text = "".join(c for c in text if not unicodedata.combining(c))
    text = re.sub(r"\u2212|\bminus (?=\d)", "-", text)
    # What lies within 1,000, don't and U.S.A., and the end of 14th.
    text = re.sub(
        r"(?<=\d),(?=\d{3})|(?<=\w)['\u2019](?=\w)(?!s\b)|(?<=\b[^\W\d])\.(?=[^\W\d]\b)"
        r"|(?<=\d)(?:st|nd|rd|th)\b",
        "",
        text,
    )
    text = re.sub(rf"\b(\d\d?) (?:of )?({_MONTH})\b", r"\2 \1", text)
    return [NUMBERS.get(word, word) for word in _WORD.findall(text)]


def _asserts(question: str, answer: str, reference: str) -> bool | None:
    if not (wanted := words(reference)):  # it is all punctuation
        return reference in answer
    skipped = ARTICLES if set(wanted) - ARTICLES else set()

    def content(text: str) -> list[str]:
        return [word for word in words(text) if word not in skipped]

    wanted, asked = content(reference), content(question)
    clauses = [content(clause) for clause in _CLAUSE_END.split(answer)]
    said = [word for clause in clauses for word in clause]
    if said == wanted:
        return True
    if not (starts := _places(wanted, said)):
        return None if set(wanted) <= set(said) else False  # its words, but apart or reordered
    if _places(wanted, asked):  # a wrong answer may repeat the question's words too
        return None

    # Each word's clause, as what comes before the word and what comes from it on.
    parts = [(clause[:at], clause[at:]) for clause in clauses for at in range(len(clause))]
    quoted = set(pairwise(asked))

    def is_asserted(start: int) -> bool:
        (before, _), (_, (_, *after)) = parts[start], parts[start + len(wanted) - 1]
        own = (word for word, then in pairwise([*before, wanted[0]]) if (word, then) not in quoted)
        is_option = "or" in before[-1:] + after[:1]
        return not (is_option or any(map(_DENIES.fullmatch, own)) or _DENIED.match(" ".join(after)))

    return any(map(is_asserted, starts)) or None


def _places(phrase: list[str], text: list[str]) -> list[int]:
    return [at for at in range(len(text)) if text[at : at + len(phrase)] == phrase]
