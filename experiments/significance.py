"""Friedman's test over data sets (section IV-C), and a paired bootstrap over test pairs."""

import json
import math
from pathlib import Path

import numpy as np

import metrics

RESAMPLE_COUNT = 1000
# USR, FCR and DIV are omitted, because resampling repeats sentences, which alone would change them.
BOOTSTRAP_KEYS = "bleu1", "bleu4", "rouge1_f", "rouge2_f", "rmse"
type Resamples = dict[str, np.ndarray]  # each score on the test pairs, then on each resample


def run_friedman_test(scores: np.ndarray) -> tuple[float, float]:
    """Return Friedman's statistic, corrected for ties, and its p, for scores (blocks, systems)."""
    k = scores.shape[1]
    a, b = scores[:, :, None], scores[:, None, :]
    ranks = (a > b).sum(2) + ((a == b).sum(2) - k) / 2  # tied ranks are averaged, then centred
    if not ranks.any():
        return 0.0, 1.0
    statistic = float((k - 1) * (ranks.sum(0) ** 2).sum() / (ranks**2).sum())
    # The chi-squared tail for k - 1 degrees of freedom: each two more add one term.
    x, odd = statistic / 2, (k - 1) % 2
    terms = (x ** (j + odd / 2) / math.gamma(j + odd / 2 + 1) for j in range((k - 1) // 2))
    return statistic, odd * math.erfc(math.sqrt(x)) + math.exp(-x) * sum(terms)


def resample_scores(directory: Path) -> Resamples:
    """Score the predictions in `directory`. Every system gets the same resampled pairs."""
    lines = [json.loads(line) for line in metrics.read_lines(directory / "predictions.jsonl")]
    references = [metrics.words(line["reference"]) for line in lines]
    outputs = [metrics.words(line.get("generated", "")) for line in lines]
    squared_errors = np.array(
        [(line.get("rating", 0) - line["true_rating"]) ** 2 for line in lines]
    )
    pairs, rng, rows = metrics.SentencePairs(references, outputs), np.random.default_rng(0), []
    for _ in range(1 + RESAMPLE_COUNT):
        rmse = math.sqrt(np.average(squared_errors, weights=pairs.weights))
        rows.append((pairs.bleu(1), pairs.bleu(4), pairs.rouge(1)[2], pairs.rouge(2)[2], rmse))
        pairs.weights = np.bincount(rng.integers(pairs.N, size=pairs.N), minlength=pairs.N)
    return dict(zip(BOOTSTRAP_KEYS, np.array(rows).T, strict=True))


def compute_differences(
    resamples: dict[str, Resamples], reference: str
) -> dict[str, dict[str, list[float]]]:
    """Return each system's scores minus those of `reference`, with their 95% intervals."""
    differences: dict[str, dict[str, list[float]]] = {}
    for system in [system for system in resamples if system != reference]:
        row = differences[f"{system} less {reference}"] = {}
        for key in [key for key in resamples[system] if key in resamples[reference]]:
            observed, *resampled = resamples[system][key] - resamples[reference][key]
            row[key] = [observed, *np.percentile(resampled, (2.5, 97.5))]
    return differences
