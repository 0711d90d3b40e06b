"""The initial user and item vectors of the default recipe.

One epoch of Adam is far too little for a rare ID to learn anything from a random initialisation.
So the first columns of each vector are a solved matrix factorisation, which gives the rating. The
others are a sum of the token vectors that its reviews use more than other reviews do, which GPT-2
can read from the first step.
"""

from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import uxrec
from data import Dataset, InputError, Parts, track_progress
from train import Settings
from uxrec_extras.recommend import factors

# The word columns have a large norm, and their dot product would dominate the rating as they
# train. So the solved columns are multiplied by this, and Eq. 6 is divided by its square.
FACTOR_SCALE = 4.0
# A token counts if this many of the ID's reviews use it. With fewer, the model overfits.
MIN_DOCUMENT_FREQUENCY = {"user": 3, "item": 2}
MIN_USER_REVIEWS = 10  # with fewer for the median user, a user's words do not generalise
SMOOTHING = 200  # this many tokens at the overall rates are added to each ID's counts
MAX_REVIEW_CHARACTERS = 2000  # the rest of a longer review is ignored
# For an edited `UXRec.rate`. The error is in standardised ratings, whose variance is 1.
HEAD_STEPS, HEAD_BATCH_SIZE, HEAD_LR = 1500, 256, 3e-3
HEAD_TEST_PAIRS, MAX_HEAD_ERROR = 2048, 0.05


def standardise_ratings(catalog: uxrec.Catalog, dataset: Dataset, train_rows: np.ndarray) -> None:
    """Set the catalog's shift and scale, so that the model's targets have mean 0 and variance 1."""
    ratings = dataset.collect_ratings(train_rows)
    values = ratings.values[ratings.train]
    catalog.shift = float(values.mean())
    # The deviation of constant ratings is rounding error, which must not be amplified.
    catalog.scale = float(values.std()) if catalog.highest > catalog.lowest else 1.0


def initialise_vectors(
    model: uxrec.UXRec,
    checkpoint: uxrec.Checkpoint,
    dataset: Dataset,
    parts: Parts,
    settings: Settings,
) -> None:
    train_rows, rank = parts["train"], settings.mf_rank
    width = min(model.users.embedding_dim, model.items.embedding_dim, model.lm.config.n_embd)
    users, items = (table.weight.data.zero_()[:, :width] for table in (model.users, model.items))
    if rank > width:
        raise InputError(f"--mf-rank must be at most the model's width, {width}, got {rank}")
    if settings.word_vectors:
        model.dot_scale.fill_(FACTOR_SCALE**-2)
        records = [dataset.records[row] for row in train_rows]
        texts = [(record.review or record.sentence)[:MAX_REVIEW_CHARACTERS] for record in records]
        tokens = [
            set(checkpoint.tokenizer.encode_ordinary(f" {text.lower().replace('\n', ' ')}"))
            for text in track_progress(texts, "reading words")
        ]
        wte, item_columns = model.lm.wte.weight.data[:, :width], slice(rank, None)
        user_ids, item_ids = dataset.users[train_rows], dataset.items[train_rows]
        # Users and items get disjoint columns, so that words add nothing to the dot product.
        if np.median(np.bincount(user_ids)) >= MIN_USER_REVIEWS:
            user_columns, item_columns = slice(rank + 1, None, 2), slice(rank, None, 2)
            vectors = compute_word_vectors(user_ids, tokens, len(users), wte, user_columns, "user")
            users[:, user_columns] = vectors
        vectors = compute_word_vectors(item_ids, tokens, len(items), wte, item_columns, "item")
        items[:, item_columns] = vectors
    if rank:
        ratings, catalog = dataset.collect_ratings(train_rows), checkpoint.catalog
        solved = factors.solve_factors(ratings, parts["validation"], catalog, rank, settings.seed)
        for table, solution in zip((users, items), solved, strict=True):
            table[:, :rank] = torch.tensor(solution) / model.dot_scale.sqrt()
        fit_rating_head(model, checkpoint.catalog, *(torch.tensor(s).float() for s in solved))


def fit_rating_head(
    model: uxrec.UXRec, catalog: uxrec.Catalog, users: Tensor, items: Tensor
) -> None:
    """Make `model.rate` predict the dot products of the solved vectors `users` and `items`.

    Eq. 6 already does. If `rate` has been edited, its own parameters are trained on random pairs.
    """

    def compute_error(pair_count: int) -> Tensor:
        u, i = (torch.randint(len(table), (pair_count,)) for table in (users, items))
        return F.mse_loss(model.eval().rate(u, i), (users[u] * items[i]).sum(1))

    if (error := compute_error(HEAD_TEST_PAIRS)) < 1e-6:
        return
    user_tables, item_tables = uxrec.find_id_parameters(model, catalog)
    excluded = {*user_tables, *item_tables, *model.lm.parameters(), *model.weighting.parameters()}
    if head := [p for p in model.parameters() if p.requires_grad and p not in excluded]:
        optimizer = torch.optim.Adam(head)
        for step in track_progress(range(HEAD_STEPS), "fitting the edited rating function"):
            optimizer.param_groups[0]["lr"] = HEAD_LR * (1 - step / HEAD_STEPS)
            compute_error(HEAD_BATCH_SIZE).backward(inputs=head)
            optimizer.step()
            optimizer.zero_grad()
        error = compute_error(HEAD_TEST_PAIRS)
    if error > MAX_HEAD_ERROR:
        raise InputError(
            f"UXRec.rate cannot reproduce the factorisation that initialises the ID vectors (mean "
            f"squared error {error:.2f}; the limit is {MAX_HEAD_ERROR}). Add --recipe paper, or "
            "--mf-rank 0 with more --epochs"
        )


def compute_word_vectors(
    ids: np.ndarray, tokens: list[set[int]], id_count: int, wte: Tensor, columns: slice, role: str
) -> Tensor:
    """Return for each ID a weighted sum of `wte[:, columns]`, with a token vector's mean norm."""
    counts_by_id: list[Counter[int]] = [Counter() for _ in range(id_count)]
    overall: Counter[int] = Counter()
    for index, review_tokens in zip(ids.tolist(), tokens, strict=True):
        counts_by_id[index].update(review_tokens)
        overall.update(review_tokens)
    rates = np.bincount(list(overall), list(overall.values()), len(wte)) / overall.total()
    centred = (wte - wte.new_tensor(rates) @ wte)[:, columns]
    vectors = centred.new_zeros(id_count, centred.size(1))
    for vector, counts in zip(vectors, counts_by_id, strict=True):
        frequent = [token for token, n in counts.items() if n >= MIN_DOCUMENT_FREQUENCY[role]]
        frequencies = np.array([counts[token] for token in frequent])
        smoothed = (frequencies + SMOOTHING * rates[frequent]) / (counts.total() + SMOOTHING)
        weights = np.sqrt(frequencies) * np.log(smoothed / rates[frequent]).clip(min=0)
        vector += centred.new_tensor(weights) @ centred[frequent]
    return F.normalize(vectors) * wte.norm(dim=1).mean()
