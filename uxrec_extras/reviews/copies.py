"""Detect duplicate reviews, such as those that Amazon lists under each variant of a product.

A duplicate in the training set would leak the text of a held-out record.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Container, Mapping

type Pair = tuple[str, str]  # a user and an item
MIN_WORDS_ANY_AUTHOR = 30  # a repeated text of this length is a duplicate, whoever wrote it
MIN_WORDS_ONE_AUTHOR = 10  # likewise, if one user wrote most occurrences
MIN_WORDS_VARIANT = 6  # one user's repeated text of this length makes its items variant candidates
VARIANT_OVERLAP = 0.5  # items are variants if they share more than this fraction of one's reviews
# Comparison ignores case and common punctuation, but not symbols such as checkboxes.
WORD_OR_SYMBOL = re.compile(r"""\w+|[^\w\s.,;:!?'’"-]""")


class Copies:
    """`duplicates` holds the pairs of `reviews`, (rating, text), that repeat another's text.

    A short phrase such as "Great product" is a duplicate only on variants of one product.
    A pair in `preferred` is retained in preference to any other.
    """

    def __init__(
        self, reviews: Mapping[Pair, tuple[float, str]], preferred: Container[Pair] = ()
    ) -> None:
        self.parents: dict[str, str] = {}
        self.duplicates: set[Pair] = set()
        self.reviews: dict[str, dict[str, object]] = defaultdict(dict)  # by item, then by user
        pairs_by_text: dict[str, list[Pair]] = defaultdict(list)
        for (user, item), (rating, text) in reviews.items():
            key = " ".join(WORD_OR_SYMBOL.findall(text.lower()))
            self.reviews[item][user] = rating, key
            pairs_by_text[key].append((user, item))
        repeated = [
            (len(re.findall(r"\w+", key)), pairs)
            for key, pairs in pairs_by_text.items()
            if len(pairs) > 1
        ]
        self.merge_variants([pairs for length, pairs in repeated if length >= MIN_WORDS_VARIANT])
        for word_count, pairs in repeated:
            author = find_majority_author(pairs)
            groups: dict[object, list[Pair]] = defaultdict(list)
            for user, item in pairs:
                if word_count >= MIN_WORDS_ANY_AUTHOR:
                    groups[None].append((user, item))
                elif word_count >= MIN_WORDS_ONE_AUTHOR and user == author:
                    groups[user].append((user, item))
                else:
                    groups[user, self.find_product(item)].append((user, item))
            for group in groups.values():
                retained = min(group, key=lambda p: (p not in preferred, self.get_sort_key(p)))
                self.duplicates |= set(group) - {retained}

    def get_sort_key(self, pair: Pair) -> tuple[int, str]:
        """Sort the most reviewed item first, so that a product's reviews stay on one item."""
        return -len(self.reviews[pair[1]]), pair[1]

    def merge_variants(self, repeated: list[list[Pair]]) -> None:
        are_variants = functools.cache(self.has_shared_reviews)
        for pairs in repeated:
            if len({user for user, _ in pairs}) == 1:  # a text by several users is boilerplate
                first, *others = (item for _, item in sorted(pairs, key=self.get_sort_key))
                for item in others:
                    first_product, product = self.find_product(first), self.find_product(item)
                    if first_product != product and are_variants(first, item):
                        self.parents[product] = first_product

    def has_shared_reviews(self, first: str, second: str) -> bool:
        """Require two users and VARIANT_OVERLAP, so that one user's boilerplate merges no items."""
        first_reviews, second_reviews = self.reviews[first], self.reviews[second]
        shared_count = sum(
            first_reviews[user] == second_reviews[user]
            for user in first_reviews.keys() & second_reviews.keys()
        )
        review_count = min(len(first_reviews), len(second_reviews))
        return shared_count >= 2 and shared_count > VARIANT_OVERLAP * review_count

    def find_product(self, item: str) -> str:
        """Return the representative of `item`'s variants (union-find, with path halving)."""
        while item in self.parents:
            parent = self.parents[item]
            self.parents[item] = self.parents.get(parent, parent)
            item = self.parents[item]
        return item


def find_majority_author(pairs: list[Pair]) -> str | None:
    """Return the user of more than half of `pairs`, or None."""
    [(user, count)] = Counter(user for user, _ in pairs).most_common(1)
    return user if count > len(pairs) / 2 else None
