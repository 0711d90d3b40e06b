"""A blind reading of a default run's reasons, beside their ablations and another system's.

    python experiments/blind.py RUN --out DIR [--rival predictions.jsonl]   # writes DIR/sheet.txt
    python experiments/blind.py RUN --out DIR --versus random               # one ablation
    python experiments/blind.py --tally DIR                                 # reads DIR/labels.txt

The pairs are from the validation part. The sheet shows each pair's distinct answers in a random
order, and the reader writes a line for each answer in labels.txt: "12b 1 0 2" says that answer b
of pair 12 is fit to show, says nothing particular to the item, and is the pair's second best.
With --versus, the sheet has only pairs on which the model and that ablation quote other sentences.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from string import ascii_lowercase

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import metrics
import train
import uxrec
from data import InputError, handle_cli_errors
from uxrec_extras.reasons import choice
from uxrec_extras.recommend import finish
from uxrec_extras.runs import rescore

REASON_COUNT = 2
MIN_ITEM_REVIEWS = 10  # training reviews of an item
MAX_PAIRS_PER_DISAGREEMENT = 5  # bounds the search of --versus
ABLATIONS = "random", "zeroed", "another item's", "another user's"
type Answer = list[list[str]]  # each reason's text and its source


def select_answers(run: Path, pairs: list[choice.Pair], ablation: str = "") -> list[Answer]:
    """Return the reasons for `pairs` under `ablation`. The predicted ratings are unchanged."""
    recommender = uxrec.load(run)
    selector, model = recommender.selector, recommender.model
    users, items = model.users.weight, model.items.weight
    if ablation == "zeroed":
        users.zero_()
        items.zero_()
    if ablation == "another item's":
        items[:-1] = items[:-1].roll(len(items) // 2, 0)  # the last one is the average
    if ablation == "another user's":
        users[:-1] = users[:-1].roll(len(users) // 2, 0)
    if ablation in ("zeroed", "another item's"):  # invalidate the saved scores
        for candidate in (*selector.candidates.get_candidates(pair.item) for pair in pairs):
            candidate.generic_score = None
    if ablation == "random":
        rng = random.Random(0)
        pools = [
            [rng.sample(group, len(group)) for group in selector.make_pools(p, "")] for p in pairs
        ]
        selected = [choice.select_round_robin(entries, REASON_COUNT, False) for entries in pools]
    else:
        selected = selector.select_reasons(pairs, REASON_COUNT)
    return [[[c.sentence, c.sentence] for c in group] for group in selected]


def write_sheet(
    run: Path,
    output_directory: Path,
    rival: Path | None,
    count: int,
    seed: int = 0,
    versus: str = "",
) -> dict[str, float]:
    settings, recommender = rescore.restore_settings(train.read_scores(run)), uxrec.load(run)
    if not recommender.selector:
        raise InputError(f"{run} holds no reviews to quote: it is not a default run")
    dataset, catalog = settings.load_dataset(), recommender.catalog
    rows = np.random.default_rng(seed).permutation(dataset.split(settings.split)["validation"])
    pairs = finish.make_pairs(recommender, dataset, rows)
    pool_sizes = np.array(
        [max(map(len, recommender.selector.make_pools(p, "")), default=0) for p in pairs]
    )
    well_reviewed = np.array(catalog.reviews)[dataset.items[rows]] >= MIN_ITEM_REVIEWS
    statistics = {
        "no reason": np.mean(pool_sizes == 0),
        "with ten reviews": np.mean(pool_sizes[well_reviewed] == 0),
    }
    if versus:
        pairs = pairs[: MAX_PAIRS_PER_DISAGREEMENT * count]
        systems = {name: select_answers(run, pairs, name) for name in ("model", versus)}
        differs = [sorted(a) != sorted(b) for a, b in zip(*systems.values(), strict=True)]
        statistics[f"other sentences, {versus}"] = np.mean(differs)
        indices = np.flatnonzero(differs)[:count]
        pairs = [pairs[n] for n in indices]
        systems = {name: [answers[n] for n in indices] for name, answers in systems.items()}
    else:
        # Take pairs until `count` have a reason. Keep the others, where a rival may have one.
        pairs = pairs[: np.searchsorted(np.cumsum(pool_sizes > 0), count) + 1]
        systems = {name: select_answers(run, pairs, name) for name in ("model", *ABLATIONS)}
        contested = np.flatnonzero(pool_sizes[: len(pairs)] > 1)
        statistics["pairs with a choice"] = len(contested)
        for name in ABLATIONS:
            changed = [systems[name][n] != systems["model"][n] for n in contested]
            statistics[f"changed, {name}"] = np.mean(changed)
        del systems["another user's"]  # a reader who does not know the user cannot judge that
    if rival:
        lines = {(p["user"], p["item"]): p for p in map(json.loads, metrics.read_lines(rival))}
        other = (lines[catalog.users[p.user], catalog.items[p.item]]["reasons"] for p in pairs)
        systems["rival"] = [[[r["text"].strip('"'), r["quote"]] for r in group] for group in other]
    sheet, key, rng = [], [], random.Random(0)
    for n, pair in enumerate(pairs):
        rating = f"{pair.rating:.1f} on a scale of {catalog.lowest:g} to {catalog.highest:g}"
        sheet += ["", f"Pair {n}: item {catalog.items[pair.item]}, predicted rating {rating}"]
        answers = {name: json.dumps(entries[n]) for name, entries in systems.items() if entries[n]}
        distinct = rng.sample(sorted(set(answers.values())), len(set(answers.values())))
        for letter, answer in zip(ascii_lowercase, distinct, strict=False):
            for text, source in json.loads(answer):
                sheet.append(
                    f"  {n}{letter}: {text}" + (f"  [source: {source}]" * (source != text))
                )
        key.append(
            {name: f"{n}{ascii_lowercase[distinct.index(a)]}" for name, a in answers.items()}
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    train.write_lines(output_directory / "sheet.txt", sheet)
    train.write_lines(output_directory / "key.json", [json.dumps(key)])
    return statistics


def count_labels(directory: Path) -> dict[str, dict[str, int]]:
    """Return each system's counts. A missing answer ranks below a fit one, above an unfit one."""
    key = json.loads((directory / "key.json").read_text())
    lines = (line.split() for line in metrics.read_lines(directory / "labels.txt") if line.strip())
    labels = {name: tuple(map(int, values)) for name, *values in lines}
    if missing := [name for pair in key for name in pair.values() if name not in labels]:
        raise InputError(f"{directory / 'labels.txt'} has no line for {missing[0]}")

    def compare_answers(reference: str | None, other: str | None) -> int:
        if reference and other:
            return labels[other][2] - labels[reference][2]
        if sole_answer := reference or other:
            return (1 if labels[sole_answer][0] else -1) * (1 if reference else -1)
        return 0

    counts = {}
    for system in sorted({system for pair in key for system in pair}):
        entries = [labels[pair[system]] for pair in key if system in pair]
        gains = np.array([compare_answers(pair.get("model"), pair.get(system)) for pair in key])
        counts[system] = {
            "answers": len(entries),
            "fit": sum(fit for fit, _, _ in entries),
            "fit and particular": sum(fit * particular for fit, particular, _ in entries),
            "the model wins": int((gains > 0).sum()),
            "the model loses": int((gains < 0).sum()),
        }
    return counts


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", nargs="?", type=Path, help="a finished default run")
    parser.add_argument("--out", type=Path, help="a directory for the sheet and its key")
    parser.add_argument("--rival", type=Path, help="another system's validation predictions")
    parser.add_argument("--versus", default="", choices=ABLATIONS, help="show only this ablation")
    parser.add_argument("--pairs", type=int, default=60, help="that have a reason (default: 60)")
    parser.add_argument("--seed", type=int, default=0, help="picks the pairs")
    parser.add_argument("--tally", type=Path, metavar="DIR", help="count a labelled sheet")
    args = parser.parse_args(argv)
    if not (args.tally or (args.run and args.out)):
        parser.error("give a run and --out, or --tally")
    with handle_cli_errors():
        if args.tally:
            print(json.dumps(count_labels(args.tally), indent=1))
        else:
            statistics = write_sheet(
                args.run, args.out, args.rival, args.pairs, args.seed, args.versus
            )
            print(json.dumps(statistics, indent=1))


if __name__ == "__main__":
    main()
