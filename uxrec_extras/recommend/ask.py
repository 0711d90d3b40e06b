"""The command line of `python uxrec.py`, which streams a run's answers to standard output."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import uxrec
from data import InputError, escape_unprintable, handle_cli_errors, log_info, track_progress
from uxrec_extras import devices
from uxrec_extras.recommend.answers import Explanation, InvalidRequest, Query, Recommender
from uxrec_extras.reviews import cells
from uxrec_extras.reviews.tables import PAIR_ROLES, Table

DEFAULT_TOP = 5  # items, if --user comes with neither --item nor --top
MAX_REPORTED_ERRORS = 20  # invalid rows of --pairs that are logged


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Ratings and reasons from a trained model.")
    parser.add_argument("run", help="the run directory that train.py wrote")
    user_group = parser.add_mutually_exclusive_group()
    user_group.add_argument("--user", help="a user's ID; a new one gets popular, well-rated items")
    user_group.add_argument(
        "--pairs", type=Path, help="a table with a user and an item in each row"
    )
    item_group = parser.add_mutually_exclusive_group()
    item_group.add_argument("--item", help="an item's ID; without --user, as for a new user")
    top_help = (
        f"recommend K items to --user (default: {DEFAULT_TOP}) or, without one, to every user"
    )
    item_group.add_argument("--top", type=int, metavar="K", help=top_help)
    parser.add_argument("--reasons", type=int, default=2, metavar="N", help="at most (default: 2)")
    parser.add_argument("--about", default="", metavar="FEATURE", help="quote only on this feature")
    parser.add_argument("--start", default="", help="words that each explanation begins with")
    parser.add_argument(
        "--generate", action="store_true", help="give the model's own sentence, which can invent"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="sample that sentence"
    )
    parser.add_argument("--seed", type=int, default=0, help="for --temperature (default: 0)")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.add_argument("--columns", default="", help="of --pairs: user=NAME,item=NAME")
    parser.add_argument("--encoding", default="utf-8", help="of --pairs")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    parser.add_argument("--precision", default="auto", choices=("auto", "bf16", "fp32"))
    args = parser.parse_args()
    if args.pairs and (args.item, args.top) != (None, None):
        parser.error("--item and --top cannot be combined with --pairs")
    if (args.user, args.item, args.pairs, args.top) == (None,) * 4:
        parser.error("give --user, --item, --pairs, or --top for every user")
    return args


class PairReader:
    """Reads a table's pairs. An invalid row is logged, counted and skipped."""

    def __init__(self, table: Table) -> None:
        self.table, self.error_count = table, 0
        # A first pass detects a corrupt file before any output. A pipe can be read only once.
        self.count = sum(1 for _ in table) if table.path.is_file() else None

    def iterate_queries(self, model: Recommender) -> Iterator[Query]:
        for location, row in self.table:
            try:
                user, item = map(cells.to_id, row or ("", ""))
                if not (user and item):
                    raise InputError("the row lacks a user or an item")
                if item not in model.items:
                    raise InputError(f"unknown item {item!r}")
            except InputError as error:
                self.error_count += 1
                if self.error_count <= MAX_REPORTED_ERRORS:
                    log_info(f"{location}: {error}")
            else:
                yield user, item, []


def print_answers(answers: Iterable[Explanation], as_json: bool) -> None:
    separator = "["
    for answer in answers:
        if as_json:
            text = textwrap.indent(json.dumps(asdict(answer), indent=1), " ")
            sys.stdout.write(f"{separator}\n{text}")
            separator = ","
        else:
            print(*map(escape_unprintable, str(answer).split("\n")), sep="\n")
    if as_json:
        print("[]" if separator == "[" else "\n]")


def find_answers(
    model: Recommender, args: argparse.Namespace, pairs: PairReader | None
) -> Iterable[Explanation]:
    request = model.make_request(
        args.start, args.reasons, args.about, args.generate, args.temperature, args.seed
    )
    queries: Iterable[Query]
    if pairs:
        queries, max_count = pairs.iterate_queries(model), pairs.count
    elif args.item is not None:
        queries, max_count = [model.make_query(args.user, args.item)], 1
    elif args.user is None:
        queries = model.iterate_recommendations(list(model.users), args.top)
        max_count = len(model.users) * min(args.top, len(model.items))
    else:
        queries = model.rank_items(args.user, DEFAULT_TOP if args.top is None else args.top)
        if not (max_count := len(queries)):
            log_info(f"user {args.user} has reviewed every item, so there is none to recommend")
    answers = model.answer_queries(queries, request)
    return track_progress(answers, "answering", max_count, model.predictor.batch_size)


def main() -> None:
    args = parse_args()
    devices.keep_freed_memory()
    with handle_cli_errors(is_out_of_memory=uxrec.is_out_of_memory):
        pairs = (
            PairReader(Table(args.pairs, PAIR_ROLES, args.columns, args.encoding))
            if args.pairs
            else None
        )
        model = uxrec.load(args.run, args.device, args.precision)
        try:
            print_answers(find_answers(model, args, pairs), args.json)
        except InvalidRequest as error:
            raise InputError(error) from error
        if pairs and pairs.error_count:
            sys.stdout.flush()
            note = (
                f"; the first {MAX_REPORTED_ERRORS} are listed above"
                if pairs.error_count > MAX_REPORTED_ERRORS
                else ""
            )
            raise InputError(f"{pairs.error_count} pairs of {args.pairs} got no answer{note}")
