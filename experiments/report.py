"""The tables of a comparison, from the record that compare.py writes. It needs no data set.

    python experiments/report.py RECORD_DIRECTORY [--columns usr bleu1 ...]

A record has comparison.json, and each run's metrics.json and log.jsonl without any review text.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gpt2
import metrics
import significance
import train
from data import handle_cli_errors
from train import Json

COLUMNS = [*metrics.TABLE_III, *"fmr grounded copied length rmse hr10 ppl".split()]
COLUMNS += "item_bits user_bits best_epoch epochs seconds".split()
PATH_SETTINGS = "data", "data_dir", "model", "out", "init_from"
type Results = dict[str, dict[str, list[Json]]]  # by data set, by system: each run's scores
type Row = dict[str, list[float]]  # by column: a mean, then a deviation or an interval if known


def write_record(directory: Path, description: Json, results: Results) -> None:
    """`description` has the model, flags, splits, seeds, published rows and bootstrap."""
    if (directory / "comparison.json").exists():
        shutil.rmtree(directory)
    paths: Json = {name: {system: [] for system in systems} for name, systems in results.items()}
    for name, systems in results.items():
        for system, scores in [(key, run) for key in systems for run in systems[key]]:
            source = Path(scores["directory"])
            (target := directory / name / source.name).mkdir(parents=True)
            paths[name][system].append(f"{name}/{source.name}")
            omitted = "constant_sentence", "resume_key", "directory"
            scores = {key: scores[key] for key in scores if key not in omitted} | {"data": name}
            scores["settings"] = {
                key: Path(value).name if key in PATH_SETTINGS else value
                for key, value in scores["settings"].items()
            }
            train.write_lines(target / "metrics.json", [json.dumps(scores)])
            if (log := source / "log.jsonl").exists():
                entries = map(json.loads, metrics.read_lines(log))
                entries = ({k: v for k, v in entry.items() if k != "samples"} for entry in entries)
                train.write_lines(target / "log.jsonl", map(json.dumps, entries))
    text = json.dumps(description | {"runs": paths}, indent=1)
    train.write_lines(directory / "comparison.json", [text])


def summarise_record(directory: Path) -> Json:
    summary = gpt2.read_json(directory / "comparison.json")
    results: Results = summary["runs"]
    for systems in results.values():
        for system, paths in systems.items():
            systems[system] = [gpt2.read_json(directory / path / "metrics.json") for path in paths]
    summary["tables"] = {
        name: make_rows(systems, summary["published"][name]) for name, systems in results.items()
    }
    return summary | {"friedman": run_friedman_tests(results), "blocks": len(results)}


def average_runs(runs: list[Json]) -> Row:
    """Return each column's mean over `runs` and, if there are several, its standard deviation."""
    keys = [*COLUMNS, *(key for key in runs[0] if key.endswith("_loss"))]
    values = {key: [run[key] for run in runs] for key in keys if all(key in run for run in runs)}
    return {
        key: [float(np.mean(column))] + ([float(np.std(column, ddof=1))] if runs[1:] else [])
        for key, column in values.items()
    }


def make_rows(systems: dict[str, list[Json]], published: dict[str, list[float]]) -> dict[str, Row]:
    rows, controls = {}, {}
    for system, runs in systems.items():
        suffix = " (older source)" if any(run["stale"] for run in runs) else ""
        rows[system + suffix] = average_runs(runs)
        if all("reasons" in run for run in runs):
            rows[f"{system}, reasons"] = average_runs([run["reasons"] for run in runs])
        if system in published:
            cells = zip(metrics.TABLE_III, published[system], strict=True)
            rows[f"{system}, published"] = {key: [value] for key, value in cells}
        for control in min((run["controls"] for run in runs), key=len):
            row = average_runs([run["controls"][control] for run in runs])
            if control == "shuffled":  # the only control that depends on the system
                rows[f"{system}, shuffled"] = row
            else:
                controls[control] = row
    return rows | controls


def run_friedman_tests(results: Results) -> dict[str, dict[str, float]]:
    """Section IV-C. Blocks must be independent, and the splits of one set share their records.

    So a block is a data set, with each system's mean on it (Demšar, JMLR 2006).
    """
    blocks = [list(map(average_runs, systems.values())) for systems in results.values()]
    tests = {}
    for key in metrics.TABLE_III:
        means = np.array([[row[key][0] for row in block if key in row] for block in blocks])
        if len(means) >= 2 and means.shape[1] >= 3:
            statistic, p = significance.run_friedman_test(means)
            tests[key] = {"statistic": statistic, "p": p}
    return tests


def format_cell(values: list[float]) -> str:
    if len(values) == 3:
        return "{:.3f} ({:.3f} to {:.3f})".format(*values)
    if 0 < values[0] < 0.001:
        return f"{values[0]:.1e}"
    digits = 3 if abs(values[0]) < 1.5 else 2 if abs(values[0]) < 30 else 1
    return " ± ".join(f"{value:.{digits}f}" for value in values)


def format_table(rows: dict[str, Row], columns: list[str]) -> list[str]:
    lines = ["| | " + " | ".join(columns) + " |", "|---" * (len(columns) + 1) + "|"]
    for name, row in rows.items():
        if any(cells := [format_cell(row[key]) if key in row else "" for key in columns]):
            lines.append(f"| {name} | " + " | ".join(cells) + " |")
    return lines


def format_report(summary: Json, columns: list[str] | None = None) -> list[str]:
    splits, seeds = summary["splits"], summary["seeds"]
    lines = [
        f"Model: {summary['model']}. Flags: {summary['flags'] or 'none'}.",
        f"Test scores: mean ± standard deviation over splits {splits} and seeds {seeds}.",
    ]
    for name, rows in summary["tables"].items():
        present = list(dict.fromkeys(key for row in rows.values() for key in row))
        ordered = [key for key in COLUMNS if key in present] + sorted(set(present) - set(COLUMNS))
        lines += ["", f"## {name}", "", *format_table(rows, columns or ordered)]
        if summary["published"][name]:
            lines += ["", "Published rows are matched to systems by inference: see docs/method.md."]
    if differences := summary["bootstrap"]:
        lines += ["", "## Paired bootstrap", "", f"95% intervals over split {splits[0]}'s pairs."]
        return [*lines, "", *format_table(differences, list(significance.BOOTSTRAP_KEYS))]
    lines += ["", "## Friedman test", ""]
    if not (tests := summary["friedman"]):
        return [*lines, "It needs three systems, and two data sets."]
    rows = {part: {key: [tests[key][part]] for key in tests} for part in ("statistic", "p")}
    return [*lines, f"Over {summary['blocks']} data sets.", "", *format_table(rows, list(tests))]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print the tables of a comparison's record.")
    parser.add_argument("record", type=Path, help="the directory OUT/NAME-record of compare.py")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, metavar="KEY", help="default: all")
    args = parser.parse_args(argv)
    with handle_cli_errors():
        print(*format_report(summarise_record(args.record), args.columns), sep="\n")


if __name__ == "__main__":
    main()
