"""A trained model's interface, in IDs and text. `uxrec.load` returns a Recommender."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

import gpt2
import uxrec
from uxrec_extras import devices
from uxrec_extras.features import find_named_features
from uxrec_extras.reasons.candidates import Candidate, CandidateStore, get_polarities
from uxrec_extras.reasons.choice import Pair, Reason, ReasonSelector
from uxrec_extras.recommend import ranking
from uxrec_extras.recommend.graph import Graph
from uxrec_extras.recommend.intervals import Intervals
from uxrec_extras.recommend.ratings import BatchRater

MAX_START_TOKENS = uxrec.MAX_TOKENS - 1
CONTRAST_PREFIX = "On the other hand: "
type Query = tuple[str | None, str, list[str]]  # a user, an item, and the value of `because`


class InvalidRequest(ValueError):
    """An argument is invalid, or is not supported by this run."""


@dataclass
class Explanation:
    user: str | None
    item: str
    rating: float
    text: str
    new_user: bool  # if True, the average user's vector was used
    reviews: int  # the item's training reviews
    mentions: dict[str, int]  # for each feature in the text, how many of those name it
    reasons: list[Reason] = field(default_factory=list)
    low: float | None = None  # the rating's 80% interval
    high: float | None = None
    because: list[str] = field(default_factory=list)  # in a recommendation
    generated: bool = False  # the text was decoded, not quoted

    def __str__(self) -> str:
        title = "" if self.user is None else f"user {self.user}, "
        title += f"item {self.item}: {self.rating:.2f}"
        if self.low is not None:
            title += f" (likely {self.low:.1f} to {self.high:.1f})"
        if self.new_user:
            title += "  (new user: the item's general explanation)"
        lines = [title, f"  {self.text}"]
        if self.generated:
            lines.append("  written by the model, which can invent")
        if counts := ", ".join(f"{feature} {count}" for feature, count in self.mentions.items()):
            lines.append(f"  mentions in the item's {self.reviews} training reviews: {counts}")
        if self.because:
            lines.append(f"  because the user reviewed {', '.join(self.because)}")
        return "\n".join(map(escape_control_characters, lines))


def to_user_id(user: object) -> str | None:
    return None if user is None else str(user)


def escape_control_characters(text: str) -> str:
    """Replace line breaks and terminal control codes by their escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Request:
    start: str = ""
    reasons: int = 2
    about: str = ""
    generate: bool = False
    sampler: uxrec.Sampler | None = None


@dataclass
class Profile:
    """The JSON in `extras["profile"]`. A run saved without uxrec_extras has none."""

    mentions: list[dict[str, int]] = field(default_factory=list)  # review counts by feature
    liked: list[list[int]] | None = None  # each user's items with a positive training rating
    blend: list[float] = field(default_factory=list)  # a ranking.Blend, after calibration
    intervals: list[list[float]] | None = None  # an Intervals, after calibration


class Recommender:
    """In each method, `text` begins with `start` and quotes up to `reasons` sentences on `about`.

    With `generate`, or from a run that holds no reviews, it is the model's own sentence:
    greedy, or sampled at `temperature` with the random numbers of `seed`.
    A `user` that is None or unknown is a new user.
    """

    def __init__(self, model: uxrec.UXRec, checkpoint: uxrec.Checkpoint, precision: str) -> None:
        """Append the average user and item to the tables of `model`, which then cannot train."""
        for table in itertools.chain(*uxrec.find_id_parameters(model, checkpoint.catalog)):
            table.data = torch.cat((table, table.mean(0, keepdim=True)))
        self.model, self.tokenizer, self.catalog = model, checkpoint.tokenizer, checkpoint.catalog
        self.predictor = uxrec.Predictor(model, checkpoint, precision)
        self.rater = BatchRater(self.predictor)
        self.profile = Profile(**json.loads(checkpoint.extras.get("profile", "{}")))
        self.selector = None
        if sentences := checkpoint.extras.get("sentences"):
            margin = float(checkpoint.extras.get("reach", "inf"))
            self.selector = ReasonSelector(self.predictor, CandidateStore(sentences), margin)
        user_ids = self.catalog.users + self.catalog.guests
        self.users: dict[str | None, int] = {user: n for n, user in enumerate(user_ids)}
        self.items = {item: n for n, item in enumerate(self.catalog.items)}
        self.average_user = len(self.catalog.users)
        self.features = set().union(*self.profile.mentions)

    def explain(
        self,
        user: str | None,
        item: str,
        start: str = "",
        reasons: int = 2,
        about: str = "",
        generate: bool = False,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> Explanation:
        """Return the predicted rating and its explanation."""
        return self.explain_pairs(
            [(user, item)], start, reasons, about, generate, temperature, seed
        )[0]

    def explain_pairs(
        self,
        pairs: Iterable[tuple[str | None, str]],
        start: str = "",
        reasons: int = 2,
        about: str = "",
        generate: bool = False,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[Explanation]:
        """Like `explain`, for many (user, item) pairs in batches."""
        queries = [self.make_query(user, item) for user, item in pairs]
        request = self.make_request(start, reasons, about, generate, temperature, seed)
        return list(self.answer_queries(queries, request))

    def recommend(
        self,
        user: str | None,
        k: int = 5,
        start: str = "",
        reasons: int = 2,
        about: str = "",
        generate: bool = False,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[Explanation]:
        """Return the `k` highest-ranked items that `user` has not reviewed."""
        request = self.make_request(start, reasons, about, generate, temperature, seed)
        return list(self.answer_queries(self.rank_items(to_user_id(user), k), request))

    def make_query(self, user: str | None, item: str) -> Query:
        if (item := str(item)) not in self.items:
            raise InvalidRequest(f"unknown item {item!r}: it is not in this model's data")
        return to_user_id(user), item, []

    def rank_items(self, user: str | None, k: int) -> list[Query]:
        return list(self.iterate_recommendations([user], k))

    def iterate_recommendations(self, users: Sequence[str | None], k: int) -> Iterator[Query]:
        """Yield the top `k` items of each of `users`, who are ranked in batches."""
        if k < 1:
            raise InvalidRequest(f"k (--top) must be at least 1, got {k}")
        names, graph = self.catalog.items, self.ranker.graph
        shortlists = self.ranker.iterate_shortlists(map(self.users.get, users), k)
        for user, shortlist in zip(users, shortlists, strict=True):
            blend, liked = ranking.NEW_USER_BLEND, graph.get_items(None)
            if (index := self.users.get(user)) is not None:
                blend, liked = ranking.Blend(*self.profile.blend), self.get_liked_items(index)
            for item in shortlist.sort_items(blend)[:k].tolist():
                yield user, names[item], [names[n] for n in graph.find_source_items(liked, item)]

    def get_liked_items(self, user: int) -> np.ndarray:
        """Return the items that `user` liked: by predicted rating, if the run saved no list."""
        if self.profile.liked is not None:
            return np.array(self.profile.liked[user], int)
        reviewed = self.ranker.graph.get_items(user)
        (ratings,) = self.predict_ratings(np.array([user]), reviewed[None])
        return reviewed[ratings >= self.catalog.liked]

    def predict_ratings(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """A `ranking.RatingFunction`. Users without a vector get the average user's."""
        return self.rater.predict_ratings(np.minimum(users, self.average_user), items)

    @cached_property
    def ranker(self) -> ranking.Ranker:
        return self.make_ranker(Graph.from_lists(self.catalog.reviewed, len(self.items)))

    def make_ranker(self, graph: Graph) -> ranking.Ranker:
        rating_range = self.catalog.highest - self.catalog.lowest
        return ranking.Ranker(graph, self.predict_ratings, rating_range, self.catalog.liked)

    def make_request(
        self, start: str, reasons: int, about: str, generate: bool, temperature: float, seed: int
    ) -> Request:
        if (length := len(self.tokenizer.encode_ordinary(start.strip()))) > MAX_START_TOKENS:
            raise InvalidRequest(f"start must have at most {MAX_START_TOKENS} tokens, got {length}")
        if reasons < 1:
            raise InvalidRequest(f"reasons must be at least 1, got {reasons}")
        if about.strip() and not self.selector:
            raise InvalidRequest(
                f"about={about!r} needs review sentences, and this run holds no reviews: "
                "train one with the default recipe"
            )
        if about.strip() and generate:
            raise InvalidRequest(
                f"about={about!r} does not apply to generated sentences: use start"
            )
        if temperature and self.selector and not generate:
            raise InvalidRequest("temperature applies only to generated sentences: add generate")
        try:
            sampler = uxrec.Sampler(temperature, seed, self.predictor.device)
        except ValueError as error:
            raise InvalidRequest(error) from error
        return Request(start.strip(), reasons, " ".join(about.lower().split()), generate, sampler)

    def answer_queries(self, queries: Iterable[Query], request: Request) -> Iterator[Explanation]:
        """Yield an Explanation for each query, in order, holding one batch at a time."""
        for batch in itertools.batched(queries, self.predictor.batch_size, strict=False):
            user_indices = [self.users.get(user, self.average_user) for user, _, _ in batch]
            users = np.minimum(user_indices, self.average_user)  # a guest has no vector either
            users[np.isin(users, self.catalog.cold_users)] = self.average_user
            items = np.array([self.items[item] for _, item, _ in batch])
            ratings = self.predictor.predict_ratings(users, items).tolist()
            pairs = list(map(Pair, users.tolist(), items.tolist(), ratings, strict=True))
            answers = list(map(self.make_explanation, batch, pairs, strict=True))
            if self.selector and not request.generate:
                # A feature in `start` becomes the subject, so that the reasons match the prefix.
                named_features = find_named_features(request.start, self.features)
                subject = request.about or (named_features[-1] if named_features else "")
                selected = self.selector.select_reasons(pairs, request.reasons, subject)
                for answer, candidates in zip(answers, selected, strict=True):
                    self.add_reasons(answer, candidates, request.start, subject)
            else:
                sentences = self.predictor.generate_sentences(
                    users, items, request.start, request.sampler
                )
                for answer, sentence in zip(answers, sentences, strict=True):
                    answer.text, answer.generated = sentence, True
                    self.count_mentions(answer, sentence)
            yield from answers

    def make_explanation(self, query: Query, pair: Pair) -> Explanation:
        user, item, because = query
        new_user, reviews = pair.user == self.average_user, self.catalog.reviews[pair.item]
        answer = Explanation(user, item, pair.rating, "", new_user, reviews, {}, because=because)
        answer.low, answer.high = self.get_interval(pair)
        return answer

    def get_interval(self, pair: Pair) -> tuple[float, float] | tuple[None, None]:
        if not self.profile.intervals:
            return None, None
        half_width = Intervals(*self.profile.intervals).get_half_width(pair.user, pair.item)
        low, high = pair.rating - half_width, pair.rating + half_width
        return max(low, self.catalog.lowest), min(high, self.catalog.highest)

    def add_reasons(
        self, answer: Explanation, selected: list[Candidate], start: str, subject: str
    ) -> None:
        """Set the reasons, text and mentions of `answer`. Only review text is put in quotes."""
        answer.reasons = [Reason(c.sentence, c.feature, c.sentence) for c in selected]
        parts = [f"{start}..."] if start else []
        for n, candidate in enumerate(selected):
            prefix = CONTRAST_PREFIX if n and candidate.polarity != selected[n - 1].polarity else ""
            parts.append(f'{prefix}"{candidate.sentence}"')
        if not selected:
            polarities = get_polarities(answer.rating, self.catalog)
            stance = (
                "" if len(polarities) > 1 else " for it" if polarities[0] > 0 else " against it"
            )
            qualifier = f" about {subject}" if subject else stance
            parts.append(f"The item's reviews give no usable reason{qualifier}.")
        answer.text = " ".join(parts)
        self.count_mentions(answer, " ".join([subject, *(c.feature for c in selected)]))

    def count_mentions(self, answer: Explanation, text: str) -> None:
        for feature in find_named_features(text, self.features):
            counts = self.profile.mentions[self.items[answer.item]]
            answer.mentions[feature] = counts.get(feature, 0)


def load(run: str | Path, device: str, precision: str) -> Recommender:
    if device == "auto" and devices.diagnose_gpu():
        device = "cpu"  # inference is fast enough on a CPU
    devices.check_gpu(device)
    torch_device = gpt2.select_device(device)
    precision = gpt2.select_precision(torch_device, precision)
    model, checkpoint = uxrec.read_model(run)
    model.to(torch_device).prepare_for_inference(precision, checkpoint.vocabulary)
    return Recommender(model, checkpoint, precision)
