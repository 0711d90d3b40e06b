"""Plot runs' validation losses, both λ, the information in each ID vector, and USR, by epoch.

    python experiments/plot.py RUN... [--out curves.png]

RUN is a run directory, finished or not, or a run in compare.py's record. A run that was
initialised from another RUN is drawn from that one's best epoch on.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

PANELS = {  # by title: the keys in log.jsonl, and their labels
    "Validation text loss": {"text": ""},
    "Validation rating loss": {"rating": ""},
    "λ: the weight is 1 / 2λ²": {"lambda_text": "text", "lambda_rating": "rating"},
    "Bits lost with a wrong vector": {"user_bits": "user", "item_bits": "item"},
    "USR of 200 sentences": {"usr": ""},
}
LINE_STYLES = "-", ":"  # of a panel's first and second key
BEST_EPOCH_MARKER: dict[str, Any] = dict(marker="o", markersize=9, fillstyle="none", linestyle="")


class RunLog(NamedTuple):
    entries: list[dict[str, Any]]
    best_epoch: int
    init_from: str  # the name of that run's directory, or ""


def read_log(run: Path) -> RunLog:
    entries = [json.loads(line) for line in (run / "log.jsonl").read_text("utf-8").splitlines()]
    if all(entry["lambda_text"] == 1 for entry in entries):  # Eq. 8's λ are constant weights
        entries = [{k: e[k] for k in e if not k.startswith("lambda_")} for e in entries]
    if not (run / "metrics.json").exists():
        return RunLog(entries, min(entries, key=lambda entry: entry["loss"])["epoch"], "")
    scores = json.loads((run / "metrics.json").read_bytes())
    return RunLog(entries, scores["best_epoch"], Path(scores["settings"].get("init_from", "")).name)


def draw_run(figure: Figure, log: RunLog, first_stage: RunLog | None, colour: str) -> None:
    offset = first_stage.best_epoch if first_stage else 0
    for axes, keys in zip(figure.axes, PANELS.values(), strict=True):
        for key, style in zip(keys, LINE_STYLES, strict=False):
            # The logs of earlier releases have no bits.
            points = {offset + entry["epoch"]: entry[key] for entry in log.entries if key in entry}
            if not points:
                continue
            if first_stage:  # each λ restarts at 1
                start = 1 if key.startswith("lambda_") else first_stage.entries[offset - 1][key]
                points = {offset: start} | points
            axes.plot(list(points), list(points.values()), f".{style}", color=colour)
            best_epoch = offset + log.best_epoch
            axes.plot(best_epoch, points[best_epoch], color=colour, **BEST_EPOCH_MARKER)


def make_figure(logs: dict[str, RunLog]) -> Figure:
    figure = Figure(figsize=(11.5, 2.9), layout="constrained")
    for axes, (title, keys) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        axes.set_title(title, fontsize="medium")
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
        if len(keys) > 1:
            styles = [Line2D([], [], color="black", linestyle=style) for style in LINE_STYLES]
            axes.legend(styles, keys.values(), frameon=False, handlelength=1.5)
    figure.axes[1].set_yscale("log")
    for index, log in enumerate(logs.values()):
        draw_run(figure, log, logs.get(log.init_from), f"C{index}")
    handles = [Line2D([], [], color=f"C{index}") for index in range(len(logs))]
    handles.append(Line2D([], [], color="black", **BEST_EPOCH_MARKER))
    labels = [*logs, "epoch kept"]
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Plot the training curves of runs.")
    parser.add_argument("runs", nargs="+", type=Path, help="directories that have a log.jsonl")
    parser.add_argument("--out", type=Path, default=Path("curves.png"))
    args, logs = parser.parse_args(argv), {}
    for run in args.runs:
        try:
            logs[str(run) if run.resolve().name in logs else run.resolve().name] = read_log(run)
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"error: {run / 'log.jsonl'} is not the log of a finished epoch: {error}")
    try:
        make_figure(logs).savefig(args.out, dpi=100)
    except (OSError, ValueError) as error:
        sys.exit(f"error: could not write {args.out}: {error}")
    print(f"wrote {args.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
