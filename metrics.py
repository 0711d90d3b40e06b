"""The metrics of the paper's section IV-A, as its tables compute them, and their controls.

Needs only numpy. To score any system's output (reference, output, blank line, and so on):

    python metrics.py generated.txt [--features FILE] [--json]

Shapes: N sentences, W words in all of them, R records in a data set.
"""

import argparse
import functools
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

Sentences = Sequence[Sequence[str]]  # each a list of words
MAX_WORDS = 10_000  # in one sentence: ROUGE-L takes the product of a pair's lengths

CLITIC_OR_PUNCTUATION = re.compile(r"('s|'m|'ve|n't|'re|'d|'ll)|,+|:+|;+|\.+|!+|\?+|[()]")


def words(text: str) -> list[str]:
    """Split a sentence as the published scorers do. Letter case is kept."""
    return [*chain.from_iterable(map(split_chunk, text.split()))]


@functools.lru_cache(2**16)
def split_chunk(chunk: str) -> tuple[str, ...]:
    """Split the clitics and punctuation off a string that has no white space."""

    def insert_spaces(match: re.Match[str]) -> str:
        if match[1]:
            return " " + match[1]
        mark = match[0][0]
        return " " + {":": ",", ";": "."}.get(mark, mark) + " "

    return tuple(CLITIC_OR_PUNCTUATION.sub(insert_spaces, chunk).split())


def check_tokenized(sentences: Iterable[object]) -> None:
    """Raise on a string: it is a sequence too, and would be scored character by character."""
    if any(issubclass(cls, (str, bytes)) for cls in set(map(type, sentences))):
        raise TypeError("a sentence is a list of words, not a string: split it with metrics.words")


def check_pairs(references: Collection[object], outputs: Collection[object]) -> None:
    if len(references) != len(outputs):
        raise ValueError(f"cannot pair {len(references)} references with {len(outputs)} outputs")
    if len(references) == 0:
        raise ValueError("there is nothing to score")


def safe_divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide counts, with 0 / 0 as 0, so that an empty sentence scores 0."""
    return numerator / np.maximum(denominator, 1)


# ---- Text quality: BLEU and ROUGE ----


def bleu(references: Sentences, outputs: Sentences, n: int = 4) -> float:
    """Corpus BLEU over orders 1 to `n`, without smoothing, times 100."""
    return SentencePairs(references, outputs).bleu(n)


def rouge(references: Sentences, outputs: Sentences, n: int | Literal["L"] = 1) -> list[float]:
    """ROUGE-`n`'s precision, recall and F, each averaged over the sentences, times 100."""
    pairs = SentencePairs(references, outputs)
    return pairs.rouge_l() if n == "L" else pairs.rouge(n)


class SentencePairs:
    """References and outputs as one flat array of word indices: N references, then N outputs."""

    def __init__(self, references: Sentences, outputs: Sentences) -> None:
        check_pairs(references, outputs)
        sentences = [*references, *outputs]
        check_tokenized(sentences)
        self.N = len(references)
        self.lengths = np.array([len(sentence) for sentence in sentences])  # (2N,)
        if self.lengths.max() > MAX_WORDS:
            raise ValueError(f"a sentence has {self.lengths.max()} words; the limit is {MAX_WORDS}")
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.sentence_index = np.repeat(
            np.arange(2 * self.N), self.lengths
        )  # (W,) each word's sentence
        index_by_word: dict[str, int] = {}
        flat = [
            index_by_word.setdefault(word, len(index_by_word))
            for word in chain.from_iterable(sentences)
        ]
        self.ids = np.array(flat, dtype=np.int64)  # (W,)
        self.weights = np.ones(self.N)  # each pair's multiplicity, which a bootstrap changes
        self.index_ngrams = functools.cache(self.compute_ngram_indices)
        self.ngrams = functools.cache(self.count_ngrams)  # BLEU and ROUGE share them

    def compute_ngram_indices(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each n-gram's first position, and the index of its distinct (pair, n-gram)."""
        if n == 0:
            return np.arange(len(self.ids)), self.sentence_index % self.N
        first, prefix = self.index_ngrams(n - 1)
        sentence = self.sentence_index[first]
        is_within_sentence = first + n <= self.starts[sentence] + self.lengths[sentence]
        key = (
            prefix[is_within_sentence] * len(self.ids) + self.ids[first[is_within_sentence] + n - 1]
        )
        return first[is_within_sentence], np.unique(key, return_inverse=True)[1]

    def count_ngrams(self, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each distinct n-gram of each pair, return the pair and its count on each side."""
        if n < 1:
            raise ValueError(f"n must be at least 1, got {n}")
        first, index = self.index_ngrams(n)
        sentence = self.sentence_index[first]
        pair = np.zeros(index.max(initial=-1) + 1, dtype=np.int64)
        pair[index] = sentence % self.N
        in_reference = np.bincount(index[sentence < self.N], minlength=len(pair))
        return pair, in_reference, np.bincount(index[sentence >= self.N], minlength=len(pair))

    def bleu(self, n: int) -> float:
        precisions = []
        for order in range(min(n, 1), n + 1):
            pair, in_reference, in_output = self.ngrams(order)
            matches, weights = np.minimum(in_reference, in_output), self.weights[pair]
            precisions.append(safe_divide(matches @ weights, in_output @ weights))
        length_ratio = safe_divide(*self.lengths.reshape(2, self.N) @ self.weights)
        return float(100 * compute_brevity_penalty(length_ratio) * np.prod(precisions) ** (1 / n))

    def rouge(self, n: int) -> list[float]:
        """As in the published scorer, this compares sets of n-grams."""
        pair, in_reference, in_output = self.ngrams(n)
        shared = np.bincount(pair, (in_reference > 0) & (in_output > 0), self.N)
        p = safe_divide(shared, np.bincount(pair, in_output > 0, self.N))
        r = safe_divide(shared, np.bincount(pair, in_reference > 0, self.N))
        return self.average_percentages(p, r, 2 * p * r / (p + r + 1e-8))

    def rouge_l(self) -> list[float]:
        shared = self.compute_lcs_lengths()
        p, r = (
            safe_divide(shared, self.lengths[self.N :]),
            safe_divide(shared, self.lengths[: self.N]),
        )
        beta = p / (r + 1e-12)
        f = (1 + beta**2) * r * p / (r + beta**2 * p + 1e-12)
        return self.average_percentages(p, r, f)

    def average_percentages(self, *columns: np.ndarray) -> list[float]:
        return [float(100 * np.average(column, weights=self.weights)) for column in columns]

    def compute_lcs_lengths(self) -> np.ndarray:
        """Longest common subsequences (N,), by dynamic programming over equally long references."""
        result = np.zeros(self.N, dtype=np.int64)
        for length in np.unique(self.lengths[: self.N]):
            pairs = np.flatnonzero(self.lengths[: self.N] == length)
            reference = self.ids[self.starts[pairs, None] + np.arange(length)]
            outputs = self.N + pairs
            row = np.zeros((len(pairs), length + 1), dtype=np.int32)
            for t in range(self.lengths[outputs].max()):
                active = np.flatnonzero(self.lengths[outputs] > t)
                match = reference[active] == self.ids[self.starts[outputs[active]] + t, None]
                best = np.maximum(row[active, 1:], row[active, :-1] + match)
                row[active, 1:] = np.maximum.accumulate(best, axis=1)
            result[pairs] = row[:, -1]
        return result


def compute_brevity_penalty(length_ratio: np.ndarray) -> np.ndarray:
    """BLEU's factor for reference length / output length."""
    return np.exp(np.minimum(0, 1 - length_ratio))


# ---- Explainability. A sentence has a feature when one of its words equals it. ----


def usr(outputs: Sentences) -> float:
    """Unique sentence ratio."""
    check_tokenized(outputs)
    return len({tuple(output) for output in outputs}) / max(len(outputs), 1)  # Eq. 11


def count_features(outputs: Sentences, features: Collection[str]) -> np.ndarray:
    """For each distinct feature, the number of outputs that have it."""
    check_tokenized(outputs)
    if isinstance(features, str):
        raise TypeError("the features are a collection of words, not one string")
    counts = Counter(chain.from_iterable(map(set, outputs)))
    return np.array([counts[feature] for feature in set(features)], dtype=np.int64)


def fcr(outputs: Sentences, features: Collection[str]) -> float:
    """Feature coverage ratio."""
    counts = count_features(outputs, features)
    return int(np.count_nonzero(counts)) / max(len(counts), 1)  # Eq. 12


def div(outputs: Sentences, features: Collection[str]) -> float:
    """The mean number of features that two outputs share. Lower is more diverse."""
    c, N = count_features(outputs, features), len(outputs)
    return int((c * (c - 1)).sum()) / max(N * (N - 1), 1)  # Eq. 13, summed by feature


def fmr(outputs: Sentences, record_features: Sequence[str]) -> float:
    """Feature matching ratio: the fraction of outputs that have their own record's feature."""
    check_pairs(record_features, outputs)
    check_tokenized(outputs)
    if isinstance(record_features, str) or not all(isinstance(f, str) for f in record_features):
        raise TypeError("each output has one feature, which is a string")
    return float(np.mean([f in output for f, output in zip(record_features, outputs, strict=True)]))


def grounded(
    outputs: Sentences, features: set[str], item_features: Sequence[Collection[str]]
) -> float:
    """The fraction of mentioned features that are in `item_features`; 1 if none."""
    check_pairs(item_features, outputs)
    check_tokenized([*outputs, *item_features])
    is_known = [
        f in seen for o, seen in zip(outputs, item_features, strict=True) for f in features & set(o)
    ]
    return float(np.mean(is_known)) if is_known else 1.0


def copied(outputs: Sentences, training: Collection[tuple[str, ...]]) -> float:
    """The fraction of outputs that are training sentences, verbatim."""
    check_tokenized(outputs)
    return float(np.mean([tuple(output) in training for output in outputs]))


def score(
    references: Sentences, outputs: Sentences, features: Collection[str] | None = None
) -> dict[str, float]:
    """Every metric that needs only the sentences and, for FCR and DIV, the feature list."""
    pairs = SentencePairs(references, outputs)
    scores = {"n": pairs.N, "bleu1": pairs.bleu(1), "bleu4": pairs.bleu(4)}
    for name, values in (("1", pairs.rouge(1)), ("2", pairs.rouge(2)), ("L", pairs.rouge_l())):
        scores |= {f"rouge{name}_{part}": value for part, value in zip("prf", values, strict=True)}
    scores["usr"] = usr(outputs)
    if features is not None:
        scores |= {"fcr": fcr(outputs, features), "div": div(outputs, features)}
    return scores


def describe_style_mismatch(references: Sentences, outputs: Sentences) -> str:
    """Return a warning if one side mostly has capitals or final punctuation and the other not."""

    def measure_style(sentences: Sentences) -> np.ndarray:
        flags = [(s[0][0].isupper(), s[-1] in (".", "!", "?")) for s in sentences if s]
        return np.mean(flags, 0) if flags else np.full(2, np.nan)

    names = "a capital first letter", "final punctuation"
    differences = [
        f"{in_outputs:.0%} of outputs and {in_references:.0%} of references have {name}"
        for name, in_references, in_outputs in zip(
            names, *map(measure_style, (references, outputs)), strict=True
        )
        if abs(in_outputs - in_references) > 0.5
    ]
    advice = ". BLEU and ROUGE count these as errors: write both sides in one style"
    return "; ".join(differences) + advice if differences else ""


# ---- Ratings ----


def compute_residuals(ratings: ArrayLike, predicted: ArrayLike) -> np.ndarray:
    """Subtract pairwise. A column (N, 1) counts as (N,), as numpy would broadcast it to (N, N)."""
    true, prediction = (np.atleast_1d(np.asarray(x, float).squeeze()) for x in (ratings, predicted))
    if true.shape != prediction.shape:
        raise ValueError(f"cannot pair ratings {true.shape} with predictions {prediction.shape}")
    check_pairs(true, prediction)
    return true - prediction


def rmse(ratings: ArrayLike, predicted: ArrayLike) -> float:
    return float(np.sqrt(np.mean(compute_residuals(ratings, predicted) ** 2)))


def mae(ratings: ArrayLike, predicted: ArrayLike) -> float:
    return float(np.mean(np.abs(compute_residuals(ratings, predicted))))


# ---- Controls: scores that need no model ----


def best_constant(candidates: Sentences, references: Sentences) -> Sequence[str]:
    """The candidate with the highest BLEU-1 when it is given as every output."""

    def disambiguate_repeats(sentence: Sequence[str]) -> list[str]:
        """Make a word's repeats distinct ("the", "the ", "the  "), to apply BLEU's clipping."""
        seen: set[str] = set()
        for word in sentence:
            while word in seen:
                word += " "
            seen.add(word)
        return list(seen)

    check_tokenized([*candidates, *references])
    document_frequency = Counter(chain.from_iterable(map(disambiguate_repeats, references)))
    matches = np.array(
        [
            sum(document_frequency.get(word, 0) for word in disambiguate_repeats(c))
            for c in candidates
        ]
    )
    lengths = np.array([len(candidate) for candidate in candidates]) * len(references)
    bleu = safe_divide(matches, lengths) * compute_brevity_penalty(
        safe_divide(np.array(document_frequency.total()), lengths)
    )
    return candidates[int(bleu.argmax())]


def predict_with_biases(
    users: np.ndarray, items: np.ndarray, ratings: np.ndarray, train: np.ndarray, ridge: float
) -> np.ndarray:
    """Mean + user bias + item bias for every record, fitted to the `train` rows."""
    u, i, mean = users[train], items[train], ratings[train].mean()
    residuals = ratings[train] - mean

    def compute_shrunk_means(ids: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
        return np.bincount(ids, values, count) / (np.bincount(ids, minlength=count) + ridge)

    user_bias = np.zeros(users.max() + 1)
    for _ in range(15):  # alternating ridge regression
        item_bias = compute_shrunk_means(i, residuals - user_bias[u], items.max() + 1)
        user_bias = compute_shrunk_means(u, residuals - item_bias[i], len(user_bias))
    predicted = mean + user_bias[users] + item_bias[items]
    return np.clip(predicted, ratings[train].min(), ratings[train].max())


def select_ridge(
    users: np.ndarray, items: np.ndarray, ratings: np.ndarray, parts: Mapping[str, np.ndarray]
) -> float:
    """The ridge strength with which `predict_with_biases` is best on the validation rows."""

    def compute_validation_rmse(ridge: float) -> float:
        predicted = predict_with_biases(users, items, ratings, parts["train"], ridge)
        return rmse(ratings[parts["validation"]], predicted[parts["validation"]])

    return min((1.0, 2.0, 3.0, 5.0, 10.0, 20.0, 50.0), key=compute_validation_rmse)


def score_ratings(ratings: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    return {"rmse": rmse(ratings, predicted), "mae": mae(ratings, predicted)}


def score_rating_controls(
    users: np.ndarray,
    items: np.ndarray,
    ratings: np.ndarray,
    parts: Mapping[str, np.ndarray],
    part: str,
) -> dict[str, dict[str, float]]:
    """The errors, on one part of a split, of two ways to predict ratings without a model."""
    rows, train = parts[part], parts["train"]
    biases = predict_with_biases(
        users, items, ratings, train, select_ridge(users, items, ratings, parts)
    )
    mean = np.full(len(rows), ratings[train].mean())
    return {
        "mean rating": score_ratings(ratings[rows], mean),
        "mean + biases": score_ratings(ratings[rows], biases[rows]),
    }


# ---- A results table ----


class TextScorer:
    """Scores any system's sentences for one part of a split, and gives the control rows."""

    def __init__(
        self,
        references: Sentences,  # (R,) every record's own sentence...
        items: Sequence[int],  # ...its item...
        features: Sequence[str],  # ...and its feature
        parts: Mapping[str, np.ndarray],
        part: str,
    ) -> None:
        self.features = set(features)
        self.references = [references[row] for row in parts[part]]
        self.record_features = [features[row] for row in parts[part]]
        self.training = dict.fromkeys(tuple(references[row]) for row in parts["train"])
        validation = [references[row] for row in parts["validation"]]
        self.constant = best_constant(list(self.training), validation)
        features_by_item: dict[int, set[str]] = {item: set() for item in items}
        for row in parts["train"]:
            features_by_item[items[row]] |= self.features.intersection(references[row])
        self.item_features = [features_by_item[items[row]] for row in parts[part]]

    def score_outputs(self, outputs: Sentences) -> dict[str, float]:
        return score(self.references, outputs, self.features) | {
            "fmr": fmr(outputs, self.record_features),
            "grounded": grounded(outputs, self.features, self.item_features),
            "copied": copied(outputs, self.training),
            "length": float(np.mean([len(output) for output in outputs])),
        }

    def score_controls(self, outputs: Sentences, seed: int) -> dict[str, dict[str, float]]:
        order = np.random.default_rng(seed).permutation(len(outputs))
        return {
            "references": self.score_outputs(self.references),
            "constant sentence": self.score_outputs([self.constant] * len(outputs)),
            "shuffled": self.score_outputs([outputs[n] for n in order.tolist()]),
        }


TABLE_III = "div usr fcr bleu1 bleu4 rouge1_p rouge1_r rouge1_f rouge2_p rouge2_r rouge2_f".split()
TABLES = (  # the label of the model's own row, and the columns
    ("model (generated)", TABLE_III),
    ("model (generated)", "fmr grounded copied length ppl item_bits user_bits".split()),
    ("model", "rmse mae hr10 ndcg10 coverage".split()),
)
NOTES = {  # lines under the tables, each shown if the scores have its key
    "style_mismatch": "warning: {style_mismatch}",
    "temperature": "generated sentences are sampled at temperature {temperature:g}",
    "constant_sentence": "constant sentence: {constant_sentence}",
    "interval_width": "80% intervals: coverage {interval_coverage:.1%}, "
    "mean width {interval_width:.2f}",
    "cold_pairs": "pairs whose user or item has no training record: {cold_pairs}",
    "no_reason": "pairs with no reason: {no_reason:.1%}",
    "seen": "pairs whose user wrote the same sentence in training: {seen:.1%}",
}


def format_table(scores: dict[str, Any]) -> list[str]:
    """Format a run's metrics.json as lines of text."""
    lines = [f"{scores['data']}: {scores['n']} {scores.get('part', 'test')} pairs"]
    added_tasks = "model", [key for key in scores if key.endswith("_loss")]
    for label, keys in (*TABLES, added_tasks):
        if keys := [key for key in keys if key in scores]:
            lines.append(" " * 17 + "".join(f" {key:>6}" for key in keys))
        rows = {label: scores, "reasons (quoted)": scores.get("reasons", {}), **scores["controls"]}
        for name, row in rows.items():
            if cells := {k: f"{row[k]:.{2 if row[k] >= 10 else 3}f}" for k in keys if k in row}:
                formatted = (f" {cells.get(key, '-'):>{max(len(key), 6)}}" for key in keys)
                lines.append(f"{name:17}" + "".join(formatted))
    return lines + [note.format(**scores) for key, note in NOTES.items() if key in scores]


# ---- Command line ----

END_TOKEN = re.compile(r"<eos>|</s>|<\|endoftext\|>|\[SEP\]", re.I)
SPECIAL_TOKEN = re.compile(rf"{END_TOKEN.pattern}|<(?:bos|sos|s|pad)>|\[(?:CLS|PAD)\]", re.I)


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error


def read_generated(path: Path) -> tuple[Sentences, Sentences]:
    """Return references and outputs. Lines are matched by position, as an output may be empty.

    A group is reference, output, blank line. PETER and NETE write context words before the output.
    """
    lines = read_lines(path)
    nonblank = [index for index, line in enumerate(lines) if line.strip()]
    size = detect_group_size(nonblank, path)
    end = nonblank[-1] // size * size + size - 1
    if end > len(lines):
        raise ValueError(f"{path}: the last reference has no output line")
    references, outputs = remove_special_tokens(lines[0:end:size], lines[size - 2 : end : size])
    return list(map(words, references)), list(map(words, outputs))


def detect_group_size(nonblank: list[int], path: Path) -> int:
    """Return 3 or 4 lines per group, from the indices of the lines that are not blank."""
    layout = "expected groups of reference, (context words,) output, one blank line"
    if not nonblank:
        raise ValueError(f"{path} is empty: {layout}")
    invalid_for_3, invalid_for_4 = ([i for i in nonblank if i % n == n - 1] for n in (3, 4))
    if not invalid_for_3:
        return 3
    if nonblank[-1] < 3 or not any(index % 4 == 2 for index in nonblank):  # no output if it were 4
        invalid_for_4 = invalid_for_3
    if invalid_for_4:
        line_number = max(invalid_for_3[0], invalid_for_4[0]) + 1
        raise ValueError(f"{path}, line {line_number} is not blank: {layout}")
    return 4


def remove_special_tokens(references: list[str], outputs: list[str]) -> tuple[list[str], list[str]]:
    """Truncate each text at EOS and remove BOS and padding, if most texts of one side have them.

    Otherwise a rare one is a word that the model generated, and counts, as in the published scorer.
    """
    counts = (sum(bool(SPECIAL_TOKEN.search(t)) for t in side) for side in (references, outputs))
    if max(counts) <= len(outputs) / 2:
        return references, outputs

    def strip_text(text: str) -> str:
        text = text.strip().removeprefix("<|endoftext|>")  # GPT-2's BOS is also its EOS
        return SPECIAL_TOKEN.sub(" ", END_TOKEN.split(text)[0])

    return list(map(strip_text, references)), list(map(strip_text, outputs))


def main() -> None:
    parser = argparse.ArgumentParser(description="Score generated explanations.")
    parser.add_argument("generated", type=Path, help="groups of reference, output, blank line")
    parser.add_argument("--features", type=Path, help="one feature per line; adds FCR and DIV")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args()
    try:
        features = None
        if args.features:
            features = {line.strip() for line in read_lines(args.features)} - {""}
            if not features:
                raise ValueError(f"{args.features} lists no feature")
        references, outputs = read_generated(args.generated)
        scores = score(references, outputs, features)
        if mismatch := describe_style_mismatch(references, outputs):
            print(f"warning: {mismatch}", file=sys.stderr)
        lines = "\n".join(f"{name:9} {round(value, 4)}" for name, value in scores.items())
        print(json.dumps(scores, indent=1) if args.json else lines, flush=True)
    except BrokenPipeError:
        os._exit(141)  # SIGPIPE's status; a normal exit would flush stdout again
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
