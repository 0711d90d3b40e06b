"""Ranks an item's quotable sentences by the model's likelihood.

For a sentence s of n tokens, a user u and an item i:

    score = log p(s | u, i) - log p(s | average user, average item) + 2 log p(s | u, i) / n

The difference is the log-likelihood ratio due to the two vectors, and the last term favours fluent
sentences. A sentence's generic score is its score for the average user. Only a shortlist, the
sentences with the highest generic scores, is rescored for a user, and only where two are close.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import gpt2
import uxrec
from uxrec_extras import features
from uxrec_extras.reasons import likelihood
from uxrec_extras.reasons.candidates import Candidate, CandidateStore, get_polarities

POOL_SIZE = 24  # the maximum per item and polarity that get a generic score
MIN_COMMON_FEATURES = 3  # a pool with this many common features excludes the rare ones
FLUENCY_WEIGHT = 2  # of the mean log-likelihood; at 1, sentences with names rank first
EXTRA_CANDIDATES = 3  # in a shortlist, beyond the number of reasons requested
MAX_SCORED_TOKENS = 28  # a longer sentence is truncated for scoring
# `rescore_margin` in standard deviations of a user's effect on adjacent sentences' score gap.
MARGIN_DEVIATIONS = 3
MARGIN_SAMPLE_SIZE = 200  # the number of gaps that it is estimated from
type ScoreKey = tuple[int, int, Candidate]  # a user, an item, and a sentence to score for them


@dataclass
class Reason:
    text: str  # one whole sentence of a training review
    feature: str
    quote: str  # the same sentence
    quoted: bool = True


class Pair(NamedTuple):
    user: int
    item: int
    rating: float


class ReasonSelector:
    """In the predictor's model, the last user and the last item are the average ones.

    Sentences whose generic scores differ by more than `rescore_margin` keep their generic order.
    """

    def __init__(
        self, predictor: uxrec.Predictor, candidates: CandidateStore, rescore_margin: float
    ) -> None:
        self.predictor, self.candidates, self.rescore_margin = predictor, candidates, rescore_margin
        self.average_user = len(predictor.catalog.users)
        self.average_item = len(predictor.catalog.items)

    def select_reasons(
        self, pairs: Sequence[Pair], count: int, subject: str = ""
    ) -> list[list[Candidate]]:
        """Return up to `count` sentences for each pair, the best first."""
        shortlists = self.make_shortlists(pairs, count, subject)
        self.sort_for_users(
            [(p, s) for p, lists in zip(pairs, shortlists, strict=True) for s in lists]
        )
        return [select_round_robin(lists, count, bool(subject)) for lists in shortlists]

    def make_shortlists(
        self, pairs: Sequence[Pair], count: int, subject: str
    ) -> list[list[list[Candidate]]]:
        """Return for each pair one shortlist per polarity, in descending generic score."""
        pools_by_pair = [(pair, self.make_pools(pair, subject)) for pair in pairs]
        self.fill_generic_scores([(p.item, pool) for p, pools in pools_by_pair for pool in pools])
        return [
            [make_shortlist(pool, math.ceil(count / len(pools)), bool(subject)) for pool in pools]
            for _, pools in pools_by_pair
        ]

    def make_pools(self, pair: Pair, subject: str) -> list[list[Candidate]]:
        """Return a non-empty list of eligible sentences for each polarity that suits the rating."""
        candidates = self.candidates.get_candidates(pair.item)
        if subject:
            candidates = [c for c in candidates if contains_phrase(c.sentence, subject)]
        polarities = get_polarities(pair.rating, self.predictor.catalog)
        if subject and not any(candidate.polarity in polarities for candidate in candidates):
            polarities = (-polarities[0],)  # fall back to the opposite polarity
        return [pool for polarity in polarities if (pool := make_pool(candidates, polarity))]

    def fill_generic_scores(self, pools: list[tuple[int, list[Candidate]]]) -> None:
        """Set `baseline` and `generic_score` in each (item, pool) with more than one sentence.

        `generic_score` is set last and marks a candidate as scored, so that no other thread reads
        one without the other.
        """
        to_rank = [(item, c) for item, pool in pools if len(pool) > 1 for c in pool]
        unscored = {c: item for item, c in to_rank if c.generic_score is None}
        keys = [(self.average_user, self.average_item, candidate) for candidate in unscored]
        baselines, _ = self.compute_log_probabilities(keys)
        for candidate, baseline in zip(unscored, baselines.tolist(), strict=True):
            candidate.baseline = baseline
        keys = [(self.average_user, item, candidate) for candidate, item in unscored.items()]
        for candidate, score in zip(unscored, self.compute_scores(keys), strict=True):
            candidate.generic_score = score

    def sort_for_users(self, shortlists: list[tuple[Pair, list[Candidate]]]) -> None:
        """Reorder each shortlist in place, from descending generic score to its user's order."""
        spans = [
            (pair, shortlist, span)
            for pair, shortlist in shortlists
            if pair.user != self.average_user
            for span in find_close_spans(shortlist, self.rescore_margin)
        ]
        keys = list(dict.fromkeys((p.user, p.item, c) for p, s, span in spans for c in s[span]))
        scores = dict(zip(keys, self.compute_scores(keys), strict=True))
        for (user, item, _), shortlist, span in spans:
            shortlist[span] = sorted(shortlist[span], key=lambda c: -scores[user, item, c])

    def estimate_rescore_margin(self, pairs: Iterable[Pair]) -> float:
        """Consume `pairs` up to MARGIN_SAMPLE_SIZE differences. Return inf if they give fewer."""
        differences: list[float] = []
        for pair in pairs:
            for shortlist in self.make_shortlists([pair], 2, "")[0]:
                if len(shortlist) > 1:
                    scores = self.compute_scores([(pair.user, pair.item, c) for c in shortlist])
                    differences += np.diff(scores - get_generic_scores(shortlist)).tolist()
            if len(differences) >= MARGIN_SAMPLE_SIZE:
                return MARGIN_DEVIATIONS * float(np.std(differences))
        return math.inf

    def compute_scores(self, keys: list[ScoreKey]) -> list[float]:
        log_p, lengths = self.compute_log_probabilities(keys)
        baselines = np.array([candidate.baseline for _, _, candidate in keys])
        return (log_p - baselines + FLUENCY_WEIGHT * log_p / lengths).tolist()

    def compute_log_probabilities(self, keys: list[ScoreKey]) -> tuple[np.ndarray, np.ndarray]:
        """Return each sentence's log p(s | u, i), and its length in tokens, including EOS."""
        predictor, model = self.predictor, self.predictor.model
        prompt_length = likelihood.get_prompt_length(model)
        limit = min(MAX_SCORED_TOKENS, model.lm.config.n_positions - prompt_length - 1)  # 1 for BOS
        tokens = np.full((len(keys), limit), model.eos)
        for row, (_, _, candidate) in zip(tokens, keys, strict=True):
            text = normalize_sentence(candidate.sentence)
            ids = predictor.tokenizer.encode_ordinary(text)[:limit]
            row[: len(ids)] = ids
        users, items = np.array([key[:2] for key in keys], int).reshape(-1, 2).T
        with gpt2.autocast(predictor.device, predictor.precision):
            log_p = likelihood.compute_log_probabilities(model, users, items, tokens)
        return log_p, (tokens != model.eos).sum(1) + 1


def normalize_sentence(sentence: str) -> str:
    """Convert to the form of the training text: lower case, without final punctuation."""
    return sentence.lower().rstrip(" .!")


def make_pool(candidates: list[Candidate], polarity: int) -> list[Candidate]:
    """Filter by `polarity`. First-person sentences and rare features are only a fallback."""
    pool = [candidate for candidate in candidates if candidate.polarity == polarity]
    pool = [candidate for candidate in pool if not candidate.is_first_person] or pool
    common = [candidate for candidate in pool if candidate.has_common_feature]
    if len({candidate.feature for candidate in common}) >= MIN_COMMON_FEATURES:
        pool = common
    return pool[:POOL_SIZE]


def make_shortlist(pool: list[Candidate], count: int, allow_overlap: bool) -> list[Candidate]:
    """Return the best `count` on distinct features, and the best EXTRA_CANDIDATES of the rest."""
    ranked = sorted(pool, key=lambda candidate: -(candidate.generic_score or 0))
    distinct = select_round_robin([ranked], count, allow_overlap)
    extra = [candidate for candidate in ranked if candidate not in distinct][:EXTRA_CANDIDATES]
    return [candidate for candidate in ranked if candidate in distinct + extra]


def get_generic_scores(candidates: list[Candidate]) -> np.ndarray:
    return np.array([candidate.generic_score or 0 for candidate in candidates])


def find_close_spans(ranked: list[Candidate], rescore_margin: float) -> list[slice]:
    """Return the runs of two or more sentences with generic score gaps within `rescore_margin`."""
    breaks = np.flatnonzero(-np.diff(get_generic_scores(ranked)) > rescore_margin) + 1
    return [slice(a, b) for a, b in itertools.pairwise([0, *breaks, len(ranked)]) if b - a > 1]


def select_round_robin(
    lists: list[list[Candidate]], count: int, allow_overlap: bool
) -> list[Candidate]:
    """Select up to `count` from `lists` alternately, skipping any that repeats a feature."""
    selected: list[Candidate] = []
    for candidate in filter(None, itertools.chain(*itertools.zip_longest(*lists))):
        if len(selected) < count and (
            allow_overlap or not any(shares_feature(candidate, c) for c in selected)
        ):
            selected.append(candidate)
    return selected


def shares_feature(a: Candidate, b: Candidate) -> bool:
    return contains_phrase(a.sentence, b.feature) or contains_phrase(b.sentence, a.feature)


@functools.lru_cache(2**16)  # --about reads all of an item's sentences for every pair
def stem_word(word: str) -> str:
    """Map a noun's singular, plural and possessive to one form: "batteries" to "battery"."""
    word = re.sub(r"(?<=\w\w[^s])s$", "", re.sub(r"['’]s$", "", word))
    return re.sub(r"(?<=\w\w)ie$", "y", re.sub(r"(ss|x|ch|sh)e$", r"\1", word))


def contains_phrase(text: str, phrase: str) -> bool:
    text_stems, phrase_stems = (
        " ".join(map(stem_word, features.split_words(part))) for part in (text, phrase)
    )
    return f" {phrase_stems} " in f" {text_stems} "
