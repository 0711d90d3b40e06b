"""Judge generated sentences as a customer would: are they true of the item, specific, and in tone?

    python experiments/judge.py RUN [--data DATA]
    python experiments/judge.py predictions.jsonl --data DATA [--split N]

Any system's predictions will do: JSON Lines with `user`, `item` and `text`, and perhaps
`rating` and `reasons`. Of a uxrec run it judges the model's own sentences, as a quotation is
supported by construction. Three small models from the hub do the judging. They only measure:
nothing in uxrec picks an output by them. docs/metrics.md defines each figure.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import train
from data import InputError, handle_cli_errors, track_progress
from uxrec_extras import features, lexicon
from uxrec_extras.reviews.tables import Table
from uxrec_extras.runs import rescore

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
ENTAILMENT = "cross-encoder/nli-deberta-v3-small"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEAREST_COUNT = 3  # of the item's sentences may entail a reason
BATCH_SIZE = 32


class Judges:
    def __init__(self) -> None:
        import transformers

        classifier = transformers.AutoModelForSequenceClassification
        model_classes = {
            EMBEDDER: transformers.AutoModel,
            ENTAILMENT: classifier,
            SENTIMENT: classifier,
        }
        self.models = {
            name: model_class.from_pretrained(name).float().eval()
            for name, model_class in model_classes.items()
        }
        self.tokenizers = {
            name: transformers.AutoTokenizer.from_pretrained(name) for name in model_classes
        }

    @torch.no_grad()
    def apply_model(
        self, name: str, inputs: Sequence[Any], extract: Callable[..., torch.Tensor]
    ) -> np.ndarray:
        """Return `extract` of the model's output for each text or pair. Duplicates run once."""
        distinct, results = sorted(set(inputs), key=lambda x: (len(str(x)), x)), {}
        for first in track_progress(range(0, len(distinct), BATCH_SIZE), name):
            batch = distinct[first : first + BATCH_SIZE]
            tokens = self.tokenizers[name](
                batch, padding=True, truncation=True, max_length=256, return_tensors="pt"
            )
            values = extract(self.models[name](**tokens), tokens["attention_mask"])
            results.update(zip(batch, values.numpy(), strict=True))
        return np.array([results[x] for x in inputs])

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        def pool_mean(output: Any, mask: torch.Tensor) -> torch.Tensor:
            summed = (output.last_hidden_state * mask[:, :, None]).sum(1)
            return torch.nn.functional.normalize(summed)

        return self.apply_model(EMBEDDER, texts, pool_mean)

    def predict_probability(self, name: str, label: str, inputs: Sequence[Any]) -> np.ndarray:
        labels = {text.lower(): n for n, text in self.models[name].config.id2label.items()}
        return self.apply_model(
            name, inputs, lambda output, _: output.logits.softmax(1)[:, labels[label]]
        )

    def are_entailed(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        return self.predict_probability(ENTAILMENT, "entailment", pairs) > 0.5

    def are_negative(self, texts: Sequence[str]) -> np.ndarray:
        return self.predict_probability(SENTIMENT, "negative", texts) > 0.5


def are_supported(judges: Judges, claims: list[str], sources: list[list[str]]) -> np.ndarray:
    """For each claim, whether one of its nearest sources entails it."""
    texts = sorted({*claims, *(sentence for group in sources for sentence in group)})
    vectors = dict(zip(texts, judges.embed(texts), strict=True))
    nearest = [
        sorted(group, key=lambda sentence: -vectors[sentence] @ vectors[claim])[:NEAREST_COUNT]
        for claim, group in zip(claims, sources, strict=True)
    ]
    is_supported = np.zeros(len(claims), bool)
    for rank in range(NEAREST_COUNT):  # only for the claims that are still unsupported
        if rows := [
            n for n, group in enumerate(nearest) if not is_supported[n] and len(group) > rank
        ]:
            is_supported[rows] = judges.are_entailed([(nearest[n][rank], claims[n]) for n in rows])
    return is_supported


def judge_predictions(
    judges: Judges, lines: list[dict[str, Any]], sentences: dict[str, list[str]], sample: int
) -> dict[str, float]:
    """`sentences` are each item's real ones. Support is judged on a seeded sample of the lines."""
    rng = np.random.default_rng(0)
    reasons = [line.get("reasons", [line]) for line in lines]  # else the whole text is one
    sampled_rows = rng.permutation(len(lines))[: sample or None]
    claims = [(reason["text"], lines[n]["item"]) for n in sampled_rows for reason in reasons[n]]
    if not claims:
        raise InputError("the predictions hold no reason to judge")
    # Another item is another line's, so that on average it has as many reviews.
    items = [line["item"] for line in lines] if len({i for _, i in claims}) > 1 else [*sentences]
    others = [rng.choice([other for other in items if other != item]) for _, item in claims]
    sources = [sentences[item] for item in [item for _, item in claims] + others]
    own_support, other = (
        are_supported(judges, 2 * [text for text, _ in claims], sources).reshape(2, -1).mean(1)
    )
    texts = [line["text"] for line in lines]
    first_person = [
        not lexicon.FIRST_PERSON.isdisjoint(features.split_words(text)) for text in texts
    ]
    scores = {
        "pairs": len(lines),
        "reasons_judged": len(claims),
        "supported": own_support,
        "supported_by_another_item": other,
        "support_gap": own_support - other,
        "first_person": np.mean(first_person),
        "quoted": np.mean([reason.get("quoted", False) for group in reasons for reason in group]),
        "no_reason": np.mean([not group for group in reasons]),
    }
    if all("rating" in line for line in lines):
        top = np.argsort([-line["rating"] for line in lines], kind="stable")[: len(lines) // 3 + 1]
        scores["negative_in_top_third"] = judges.are_negative([texts[n] for n in top]).mean()
    if all("reference" in line for line in lines):
        cosines = judges.embed(texts), judges.embed([line["reference"] for line in lines])
        scores["lift"] = float((cosines[0] * (cosines[1] - cosines[1].mean(0))).sum(1).mean())
    return {name: np.round(value, 4).item() for name, value in scores.items()}


def read_predictions(path: Path) -> list[dict[str, Any]]:
    table = Table(path, (), "", "utf-8")
    lines = []
    for location, line in table.iterate_json_objects(table.read_lines()):
        if not all(isinstance(line.get(key), str) for key in ("user", "item", "text")):
            raise InputError(f"{location}: it needs a user, an item and a text")
        if isinstance(line.get("generated"), str):  # in uxrec.py's --json it is only a flag
            line = {k: v for k, v in line.items() if k != "reasons"} | {"text": line["generated"]}
        lines.append(line | ({"rating": float(line["rating"])} if "rating" in line else {}))
    return lines


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("predictions", type=Path, help="a run directory, or a predictions.jsonl")
    parser.add_argument("--data", help="as for train.py (default: the run's)")
    parser.add_argument("--split", type=int, help="as for train.py (default: the run's, or 1)")
    parser.add_argument("--sample", type=int, default=300, help="pairs judged for support; 0: all")
    args = parser.parse_args(argv)
    with handle_cli_errors():
        path, flags = args.predictions, {"data": args.data, "split": args.split}
        flags = {name: value for name, value in flags.items() if value is not None}
        if path.is_dir():
            settings = rescore.restore_settings(train.read_scores(path), **flags)
            path /= "predictions.jsonl"
        elif args.data:
            settings = train.Settings(**flags)
        else:
            raise InputError("a file of predictions needs --data, for the items' real sentences")
        lines, dataset = read_predictions(path), settings.load_dataset()
        parts, predicted_pairs = (
            dataset.split(settings.split),
            {(p["user"], p["item"]) for p in lines},
        )
        if unknown := {item for _, item in predicted_pairs}.difference(dataset.item_ids):
            raise InputError(f"{settings.data} has no item {min(unknown)!r}")
        sentences = defaultdict(list)
        for name, rows in parts.items():  # all but the part that the predictions are for
            records = [dataset.records[row] for row in rows]
            if name == "train" or predicted_pairs.isdisjoint(record[:2] for record in records):
                for record in records:
                    sentences[record.item] += (record.review or record.sentence).split("\n")
        print(json.dumps(judge_predictions(Judges(), lines, sentences, args.sample), indent=1))


if __name__ == "__main__":
    main()
