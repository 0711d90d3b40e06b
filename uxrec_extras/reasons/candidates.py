"""Each item's quotable sentences, and their serialized form in model.pt."""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from uxrec import Catalog
from uxrec_extras import features, lexicon
from uxrec_extras.reasons import quotable

MAX_CANDIDATES = 200  # per item and polarity, which bounds the cost of an answer
MIXED_BAND = 0.125  # ratings this fraction of the scale below `liked` get both polarities
COMMON_FEATURE_COUNT = 150  # a rarer feature is often incidental, or part of a film's plot
ITEM_CACHE_SIZE = 4096
type RatedReview = tuple[str, float]  # a review's text, one sentence per line, and its rating


@dataclass(eq=False)
class Candidate:
    sentence: str
    feature: str
    polarity: int  # 1 for positive, -1 for negative
    is_first_person: bool  # it contains "I" or "we"
    has_common_feature: bool  # its feature is in FeatureSets.common
    # These do not depend on the user, so choice.py computes them once.
    baseline: float | None = None  # its log-probability for the average user and the average item
    generic_score: float | None = None  # its score for the average user and this item


class CandidateStore:
    """Holds one JSON text per item, and parses it on first use."""

    def __init__(self, texts: list[str]) -> None:
        self.texts = texts
        self.get_candidates = functools.lru_cache(ITEM_CACHE_SIZE)(
            lambda item: parse_candidates(texts[item])
        )


def parse_candidates(text: str) -> list[Candidate]:
    return [Candidate(*fields) for fields in json.loads(text)]


def serialize_candidates(candidates: Iterable[Candidate]) -> str:
    return json.dumps([list(vars(candidate).values()) for candidate in candidates])


def find_features(texts: Sequence[str], labels: Sequence[str]) -> quotable.FeatureSets:
    label_counts = Counter(label.lower().rpartition(" ")[2] for label in labels)
    return make_feature_sets(
        features.find_words(features.sample_texts(texts))[0] | set(label_counts), label_counts
    )


def make_feature_sets(known: set[str], counts: Counter[str]) -> quotable.FeatureSets:
    ranked = [word for word, _ in counts.most_common() if word not in lexicon.WHOLE_ITEM]
    return quotable.FeatureSets(known, set(ranked[:COMMON_FEATURE_COUNT]))


def get_polarities(rating: float, catalog: Catalog) -> tuple[int, ...]:
    """Return the polarities that suit `rating`: positive (1), negative (-1), or both in order."""
    if rating >= catalog.liked:
        return (1,)
    deficit, band = catalog.liked - rating, MIXED_BAND * (catalog.highest - catalog.lowest)
    return (1, -1) if deficit < band / 2 else (-1, 1) if deficit <= band else (-1,)


def extract_candidates(
    reviews: Iterable[RatedReview],
    feature_sets: quotable.FeatureSets,
    catalog: Catalog,
    is_english: bool,
) -> str:
    """Serialize an item's quotable sentences whose polarity suits their review's rating."""
    by_polarity: dict[int, dict[str, Candidate]] = {1: {}, -1: {}}
    for review, rating in reviews:
        polarities = get_polarities(rating, catalog)[: None if is_english else 1]
        for sentence, polarity in itertools.product(
            quotable.iterate_whole_sentences(review), polarities
        ):
            if feature := quotable.find_opinion_target(
                sentence, polarity, feature_sets, is_english
            ):
                words = features.split_words(sentence.replace("’", "'").rstrip(".!"))
                is_first_person = not lexicon.FIRST_PERSON.isdisjoint(words)
                candidate = Candidate(
                    sentence, feature, polarity, is_first_person, feature in feature_sets.common
                )
                by_polarity[polarity][" ".join(words)] = candidate
    return serialize_candidates(
        c for by_text in by_polarity.values() for c in interleave_features(list(by_text.values()))
    )


def interleave_features(candidates: list[Candidate]) -> list[Candidate]:
    """Return up to MAX_CANDIDATES, round-robin over features in descending frequency."""
    totals = Counter(candidate.feature for candidate in candidates)
    occurrences: Counter[str] = Counter()

    def get_sort_key(candidate: Candidate) -> tuple[bool, bool, int, int]:
        occurrences[feature := candidate.feature] += 1
        return (
            candidate.is_first_person,
            not candidate.has_common_feature,
            occurrences[feature],
            -totals[feature],
        )

    return sorted(candidates, key=get_sort_key)[:MAX_CANDIDATES]
