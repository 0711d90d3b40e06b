"""The filter that decides which sentences of a review may be shown as a reason.

It rejects sentences and never edits one, and it favours precision over recall. choice.py ranks the
sentences that pass.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from uxrec_extras import features, lexicon

WORD_COUNTS = range(3, 23)
MAX_TITLE_WORDS = 3  # as in "very friendly staff"
MAX_OPINION_DISTANCE = 4  # in words, between an opinion word and its feature
OPINION_WORDS = {1: lexicon.PRAISE | lexicon.APPROVAL, -1: lexicon.FAULTS | lexicon.DISAPPROVAL}
BLOCKED_WORDS = lexicon.NEGATIONS | lexicon.DOUBTS | lexicon.CONTRASTS | lexicon.THIRD_PERSON
# Words, commas and final punctuation. This excludes questions, quotations, brackets, checkboxes,
# links, e-mail addresses and markup.
PLAIN_SENTENCE = re.compile(r"[^\W_](?:[^\W_]|[ ,;&$%-]|(?<=\w)['’]|(?<=\d)\.(?=\d))*(?:\.|!+)?")
PHONE_OR_SITE = re.compile(r"\d(?:\D*\d){4}|\bwww\b|\bdot (?:com|net|org)\b")  # five digits or more
OPENING_DELIMITER = re.compile(r"\(|(?<!\S)['‘](?=\w)")  # a bracket, or a quotation in single marks
CLOSING_DELIMITER = re.compile(r"\)|(?<=\S)['’](?!\w)")


class FeatureSets(NamedTuple):
    known: set[str]
    common: set[str]  # the most frequent ones, such as "room" or "acting"


def iterate_whole_sentences(review: str) -> Iterator[str]:
    """Yield the lines of `review` that are complete sentences, outside quotes and brackets."""
    lines = review.split("\n")
    is_terminated = [line.endswith((".", "!", "?")) for line in lines]
    if not any(is_terminated):  # without final punctuation, a capital letter marks a boundary
        is_terminated = [not line[:1].islower() for line in lines[1:]]
    is_boundary = [True, *is_terminated[: len(lines) - 1], True]
    quote_count = bracket_depth = 0
    for n, line in enumerate(lines):
        if is_boundary[n] and is_boundary[n + 1] and quote_count % 2 == 0 and bracket_depth == 0:
            yield line
        quote_count += len(re.findall('["“”«»]', line))
        bracket_depth = max(
            bracket_depth
            + len(OPENING_DELIMITER.findall(line))
            - len(CLOSING_DELIMITER.findall(line)),
            0,
        )


def find_opinion_target(
    sentence: str, polarity: int, feature_sets: FeatureSets, is_english: bool = True
) -> str:
    """Return the feature that `sentence` evaluates with `polarity`, or "" if it is not quotable.

    If `is_english` is False, `polarity` is not checked against the lexicon.
    """
    text = sentence.lower().replace("’", "'")
    words = re.findall(r"\w+(?:['-]\w+)*", text)
    if len(words) not in WORD_COUNTS or not PLAIN_SENTENCE.fullmatch(sentence):
        return ""
    opinion_indices = [
        n for n, word in enumerate(words) if word in OPINION_WORDS[polarity] or not is_english
    ]
    if not opinion_indices or not OPINION_WORDS[-polarity].isdisjoint(words):
        return ""
    if (
        "n't" in text
        or not BLOCKED_WORDS.isdisjoint(words)
        or words[0] in lexicon.DEPENDENT_OPENERS
    ):
        return ""
    if PHONE_OR_SITE.search(text) or lexicon.SWEARING.search(text):
        return ""
    if features.DECODED_TWICE.search(sentence):
        return ""
    first_word = words[1] if words[0] in features.DEGREES else words[0]
    longest_clause = max(len(clause.split()) for clause in text.split(","))
    if (
        first_word in OPINION_WORDS[polarity]
        and text[-1] not in ".!"
        and longest_clause > MAX_TITLE_WORDS
    ):
        return ""  # possibly a title joined to the text: "Great stay the room was clean"
    targets = [
        (word not in feature_sets.common, abs(m - n), word)
        for m, word in enumerate(words)
        if word in feature_sets.known
        and word not in lexicon.EMPTY_NOUNS
        and word not in OPINION_WORDS[polarity]
        for n in opinion_indices
        if abs(m - n) <= MAX_OPINION_DISTANCE
    ]
    return min(targets)[2] if targets else ""
