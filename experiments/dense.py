"""Filter a data set to its most active users and most reviewed items: small, but dense.

    python experiments/dense.py SET --out DIRECTORY [--size 250]

The directory has the paper's layout, and five new splits.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import data


def mask_most_frequent(ids: np.ndarray, size: int) -> np.ndarray:
    """Return True for each record whose ID is among the `size` most frequent."""
    return np.isin(ids, np.argsort(-np.bincount(ids), kind="stable")[:size])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Filter a data set to its dense core.")
    parser.add_argument("data", help="a set, as train.py's --data takes it")
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--size", type=int, default=250, help="users, and items (default: 250)")
    args = parser.parse_args(argv)
    if args.size < 1:
        parser.error(f"--size must be at least 1, got {args.size}")
    with data.handle_cli_errors():
        data.check_directory_empty(args.out)
        dataset = data.load(args.data)
        rows = np.flatnonzero(
            mask_most_frequent(dataset.users, args.size)
            & mask_most_frequent(dataset.items, args.size)
        )
        if len(rows) == 0:
            raise data.InputError("those users reviewed none of those items: raise --size")
        data.write_dataset(
            data.Dataset(dataset.name, [dataset.records[row] for row in rows]), args.out
        )
        data.log_info(f"wrote {len(rows)} of {len(dataset.records)} records to {args.out}")


if __name__ == "__main__":
    main()
