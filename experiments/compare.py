"""The paper's Table III from one command, with controls, ablations and your own systems.

    python experiments/compare.py --data tripadvisor amazon yelp
    python experiments/compare.py --data DATA --systems paper --predictions mine=out/{split}.csv

Any flag of train.py is passed on to every system, unless it is one that defines the system.
Finished runs are reused and interrupted ones resume, if the code that they used has not changed.
It writes OUT/NAME.md, OUT/NAME.json, and OUT/NAME-record/ for report.py and plot.py.
"""

import argparse
import gc
import itertools
import json
import re
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import data
import provenance
import report
import significance
import train
import uxrec
from data import InputError, log_info
from systems import ABLATIONS, PUBLISHED, RANKING_SCORES, SAMPLED, SYSTEMS, TABLE_SYSTEMS
from train import Json
from uxrec_extras import devices
from uxrec_extras.runs import rescore

# compare.py sets these for each run, so they are not passed on.
RESERVED_SETTINGS = "data split seed out resume overwrite recipe init_from keep_epoch".split()


class Comparison:
    """The systems of one data set, split and seed. Each is run at most once."""

    def __init__(self, args: argparse.Namespace, directory: Path, flags: Json) -> None:
        self.args, self.directory, self.flags = args, directory, flags
        self.results: dict[str, Json] = {}

    def get_directory(self, name: str) -> Path:
        split, seed = self.flags["split"], self.flags["seed"]
        return self.directory / (f"{name}-{split}-seed{seed}" if seed else f"{name}-{split}")

    def get_scores(self, name: str) -> Json:
        if name not in self.results:
            if name in SYSTEMS:
                scores = self.train_system(name)
            else:
                scores = self.sample_paper() if name == SAMPLED else self.score_predictions(name)
            self.results[name] = scores | {"directory": str(self.get_directory(name))}
            gc.collect()  # a run holds gigabytes in reference cycles
        return self.results[name]

    def train_system(self, name: str) -> Json:
        """Return a system's test scores, without those that do not apply to it."""
        system, directory = SYSTEMS[name], self.get_directory(name)
        flags = system.defaults | self.flags | system.settings | {"out": str(directory)}
        first_stage = self.get_scores(system.init_from) if system.init_from else {}
        if first_stage:
            flags["init_from"] = first_stage["directory"]
        if system.same_epoch_as:
            flags["keep_epoch"] = self.get_scores(system.same_epoch_as)["best_epoch"]
        if name == "pepler-prompts" and self.args.prompt_epochs:
            flags["epochs"] = self.args.prompt_epochs
        log_info(f"--- {directory}")
        change = self.check_staleness(system.make_run(train.Settings(**flags, resume=True)))
        is_retrained = bool(change) and self.args.stale == "retrain"
        is_stale = bool(change) and not is_retrained
        is_finished = (directory / "metrics.json").exists() and not is_retrained
        recorder = provenance.record_used_code(directory, is_replacing=is_retrained)
        with nullcontext() if is_stale or is_finished else recorder:
            settings = train.Settings(**flags, resume=not is_retrained, overwrite=is_retrained)
            scores = system.make_run(settings).fit_and_score()
        omitted = system.omitted_scores
        if settings.rating_weight == 0:
            omitted += "rmse", "mae"
        scores = {key: value for key, value in scores.items() if key not in omitted}
        scores["seconds"] += first_stage.get("seconds", 0)
        return scores | {"stale": is_stale or first_stage.get("stale", False)}

    def check_staleness(self, run: train.Run) -> str:
        """Describe what has changed since the work in the run's directory was done, if anything."""
        directory = Path(run.settings.out)
        if (directory / "metrics.json").exists():
            saved = train.read_scores(directory)
        elif (directory / "resume.pt").exists():
            saved = uxrec.read_contents(directory / "resume.pt")
        else:
            return ""
        change = (
            "" if saved.get("source") == run.source else provenance.find_changed_code(directory)
        )
        change = "the source" if change is None else change
        if saved["resume_key"].get("init_from", "") != run.resume_key["init_from"]:
            change = "its first stage"
        if change:
            message = f"{change} has changed since {directory} was trained"
            if self.args.stale == "refuse":
                raise InputError(
                    f"{message}: add --stale retrain, or --stale reuse to report it as is"
                )
            log_info(f"{message}: going to {self.args.stale} it")
        return change

    def sample_paper(self) -> Json:
        paper, directory = self.get_scores("paper"), self.get_directory(SAMPLED)
        model, saved = Path(paper["directory"], "model.pt"), directory / "metrics.json"
        is_current = saved.exists() and saved.stat().st_mtime >= model.stat().st_mtime
        is_current = is_current and provenance.find_changed_code(directory) == ""
        temperature = self.args.temperature
        if not (is_current and train.read_scores(directory).get("temperature") == temperature):
            shutil.rmtree(directory, ignore_errors=True)
            names = *train.READ_SETTINGS, "data", "device"
            flags = {name: self.flags[name] for name in names if name in self.flags}
            with provenance.record_used_code(directory):
                rescore.score_path(model.parent, temperature=temperature, out=directory, **flags)
        scores = train.read_scores(directory) | {"stale": paper["stale"]}
        return {key: scores[key] for key in scores if key not in (*RANKING_SCORES, "reasons")}

    def score_predictions(self, name: str) -> Json:
        path = self.args.predictions[name]
        for key, value in (self.flags | {"data": self.directory.name}).items():
            path = path.replace(f"{{{key}}}", str(value))
        columns = self.args.prediction_columns
        held_out, metadata = rescore.score_file(Path(path), "test", columns, **self.flags)
        train.check_output_directory(directory := self.get_directory(name), allow_run=True)
        held_out.write_results(directory, metadata)
        return held_out.scores | metadata | {"stale": False}


def find_published_rows(dataset: data.Dataset, systems: list[str]) -> dict[str, tuple[float, ...]]:
    """Return Table III's rows for `systems`, if `dataset` has the counts of a set in Table II."""
    counts = len(dataset.records), len(dataset.user_ids), len(dataset.item_ids)
    rows = next((PUBLISHED[name] for name, row in data.TABLE_II.items() if row[1:] == counts), {})
    if rows and "two-stage" not in systems:
        rows = rows | {"paper": rows["two-stage"]}
    return {system: rows[system] for system in systems if system in rows}


def run_bootstrap(systems: dict[str, list[Json]], split: int) -> Json:
    """Compare each system with two-stage, or else with the last one. Seeds are averaged."""
    resamples = {}
    for system, runs in data.track_progress(systems.items(), "resampling, in systems"):
        directories = [Path(run["directory"]) for run in runs if run["settings"]["split"] == split]
        by_seed = list(map(significance.resample_scores, directories))
        keys = [key for key in significance.BOOTSTRAP_KEYS if key in runs[0]]
        resamples[system] = {key: np.mean([seed[key] for seed in by_seed], 0) for key in keys}
    reference = "two-stage" if "two-stage" in systems else list(systems)[-1]
    return significance.compute_differences(resamples, reference)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add_argument = parser.add_argument
    add_argument("--data", nargs="+", required=True, help="as for train.py")
    default_systems = [*TABLE_SYSTEMS, SAMPLED]
    help_text = f"default: {' '.join(default_systems)}. Others: pepler {' '.join(ABLATIONS)}"
    choices = [*SYSTEMS, SAMPLED]
    add_argument(
        "--systems",
        nargs="*",
        choices=choices,
        default=default_systems,
        metavar="S",
        help=help_text,
    )
    help_text = "your system's file; {split}, {seed} and {data} in PATH are replaced"
    add_argument("--predictions", nargs="+", default=[], metavar="NAME=PATH", help=help_text)
    add_argument("--prediction-columns", default="", help="of those files, as for train.py --score")
    add_argument("--splits", nargs="+", type=int, choices=data.ALL_SPLITS, default=data.SPLITS)
    add_argument("--seeds", "--seed", nargs="+", type=int, default=[0])
    add_argument(
        "--temperature", type=float, default=1.0, help="of the system `sampled` (default: 1)"
    )
    add_argument("--out", type=Path, default=Path("runs/compare"))
    add_argument("--name", default="table3", help="of the output files")
    add_argument(
        "--prompt-epochs", type=int, help="the maximum for the first stage of `pepler` alone"
    )
    help_text = "what to do with a run whose code has changed (default: refuse)"
    add_argument(
        "--stale", choices=("refuse", "retrain", "reuse"), default="refuse", help=help_text
    )
    train.add_setting_flags(parser, exclude=RESERVED_SETTINGS)
    args = parser.parse_args(argv)
    if args.prompt_epochs is not None and args.prompt_epochs < 1:
        parser.error(f"--prompt-epochs must be at least 1, got {args.prompt_epochs}")
    if not 0 < args.temperature < float("inf"):
        parser.error(f"--temperature must be above 0, got {args.temperature}")
    entries, args.predictions = args.predictions, {}
    for entry in entries:
        match = re.fullmatch(r"(\w[\w.-]*)=(.+)", entry)
        if not match or match[1] in (*choices, *args.predictions):
            parser.error(f"--predictions takes NAME=PATH with a new NAME, got {entry!r}")
        args.predictions[match[1]] = match[2]
    if not (args.systems or args.predictions):
        parser.error("give --systems or --predictions")
    if len({Path(source).resolve().name for source in args.data}) < len(args.data):
        parser.error("two data sets have the same name, and would share a directory")
    args.splits, args.seeds = sorted(set(args.splits)), sorted(set(args.seeds))
    return args


def format_flags(flags: Json) -> str:
    """Format the flags that affect the scores, as on a command line."""
    arguments = []
    for name, value in flags.items():
        if name not in ("model", "data_dir", "save_every"):
            flag = train.format_flag(name if value is not False else f"no_{name}")
            arguments += [flag] if isinstance(value, bool) else [flag, str(value)]
    return " ".join(arguments)


def run_comparisons(args: argparse.Namespace) -> list[str]:
    names = train.Settings.__dataclass_fields__.keys() - RESERVED_SETTINGS
    flags = {name: value for name, value in vars(args).items() if name in names}
    systems, published = list(dict.fromkeys([*args.predictions, *args.systems])), {}
    comparisons: dict[str, list[Comparison]] = {}
    for source in args.data:  # find any error in the inputs before hours of training
        name = Path(source).resolve().name
        dataset = train.Settings(data=source, **flags).load_dataset()
        published[name], comparisons[name] = find_published_rows(dataset, systems), []
        for split, seed in itertools.product(args.splits, args.seeds):
            dataset.split(split)
            run_flags = flags | dict(data=source, split=split, seed=seed)
            comparisons[name].append(comparison := Comparison(args, args.out / name, run_flags))
            for system in args.predictions:
                comparison.get_scores(system)
    results: report.Results = {name: {system: [] for system in systems} for name in comparisons}
    for name in comparisons:
        for comparison, system in itertools.product(comparisons[name], systems):
            results[name][system].append(comparison.get_scores(system))
    description = dict(model=Path(flags.get("model", train.Settings.model)).name, bootstrap={})
    description |= dict(flags=format_flags(flags), splits=args.splits, seeds=args.seeds)
    if len(results) == 1 and len(systems) >= 2:
        description["bootstrap"] = run_bootstrap(results[name], args.splits[0])
    record = args.out / f"{args.name}-record"
    report.write_record(record, description | {"published": published}, results)
    summary = report.summarise_record(record)
    train.write_lines(args.out / f"{args.name}.json", [json.dumps(summary, indent=1)])
    train.write_lines(args.out / f"{args.name}.md", lines := report.format_report(summary))
    return lines


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    devices.keep_freed_memory()
    interrupt_message = "stopped; the same command continues from the last checkpoint"
    with data.handle_cli_errors(train.MEMORY_ADVICE, interrupt_message, uxrec.is_out_of_memory):
        print(*run_comparisons(args), sep="\n")


if __name__ == "__main__":
    main()
