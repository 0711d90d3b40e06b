"""Train the model (the paper's sections III-C and IV-B), then score it on the test set.

    python train.py                                      # the synthetic demo
    python train.py --data tripadvisor                   # the paper's data and settings
    python train.py --score runs/demo-default            # score a finished run again

In order: the settings, the loop (`Run.fit`), its set-up, scoring, checkpoints, the command line.
Shapes: R records, T positions.
"""

import argparse
import functools
import hashlib
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import tiktoken
import torch
from torch import Tensor

import data
import gpt2
import metrics
import uxrec
from data import (
    ALL_SPLITS,
    ZERO_INTERPRETATIONS,
    Dataset,
    InputError,
    Parts,
    log_info,
    track_progress,
)

# Only `main` and `read_scores` use the package. The paper's recipe runs without it.
lazy from uxrec_extras import devices
lazy from uxrec_extras.runs import extended, migrate, rescore

WARMUP_FRACTION = 0.05  # of the steps, in which the learning rate rises under --decay
type Json = dict[str, Any]
type ForwardFunction = Callable[[uxrec.Batch], uxrec.Losses]  # the model, or a wrapper around it


def define_flag(default: Any, help: str, choices: Sequence[Any] = (), **metadata: Any) -> Any:
    """A field of `Settings`. One with a `paper` value is None until the recipe is known."""
    metadata |= dict(default=default, help=help, choices=choices)
    return field(default=None if "paper" in metadata else default, metadata=metadata)


@dataclass
class Settings:
    """Every flag. `paper=` is section IV-B's value, where the default recipe has another."""

    data: str = define_flag("demo", "demo (synthetic), tripadvisor, amazon, yelp, or a path")
    data_dir: str = define_flag("data", "the directory of the paper's three sets")
    columns: str = define_flag("", "a review file's: user=NAME,item=...,rating=...,text=...")
    encoding: str = define_flag("utf-8", "a review file's encoding")
    min_reviews: int = define_flag(2, "drop a review file's users and items that have fewer")
    zero: str = define_flag("", "what a review file means by a rating of 0", ZERO_INTERPRETATIONS)
    split: int = define_flag(1, "which 8:1:1 split; the paper has 1 to 5", ALL_SPLITS)
    model: str = define_flag("gpt2", "a size such as distilgpt2, a hub repository or a directory")
    recipe: str = define_flag("", "paper for the paper's sets, else default", ("default", "paper"))
    seed: int = define_flag(0, "the same seed gives the same results on one CPU", maximum=2**32)
    device: str = define_flag("auto", "auto, cpu, cuda, cuda:N or mps")
    precision: str = define_flag("auto", "auto is bf16 where that is fast", gpt2.PRECISIONS)
    out: str = define_flag("", "the output directory (default: runs/DATA-RECIPE)")
    resume: bool = define_flag(False, "continue from the last checkpoint, if there is one")
    overwrite: bool = define_flag(False, "replace the run in --out, once this one has finished")
    init_from: str = define_flag("", "a run whose weights to start from, with new Adam and λ")
    compile: bool = define_flag(False, "apply torch.compile to the training step")
    save_every: float = define_flag(300.0, "seconds between checkpoints")

    weighting: str = define_flag("uncertainty", "Eq. 10, 9 or 8", uxrec.UncertaintyLoss.WEIGHTINGS)
    rating_weight: float = define_flag(1.0, "for --weighting fixed; 0 drops the rating task")
    freeze_lm: bool = define_flag(False, "train only the user and item vectors")
    select: str = define_flag("sum", "the validation loss that selects the epoch", ("sum", "text"))
    patience: int = define_flag(5, "early stopping: epochs without improvement", minimum=1)
    keep_epoch: int = define_flag(0, "take this epoch as the best; 0 selects it by validation")
    max_steps: int = define_flag(0, "stop after this many steps; 0 is no limit")
    adam_eps: float = define_flag(1e-8, "Adam's epsilon")

    epochs: int = define_flag(1, "the maximum", minimum=1, paper=50)
    batch_size: int = define_flag(32, "over all devices", minimum=1, paper=128)
    lr: float = define_flag(2e-4, "Adam's learning rate", paper=1e-3)
    id_lr_factor: float = define_flag(5.0, "multiplies --lr for the ID vectors", paper=1.0)
    decay: bool = define_flag(True, "warm the learning rate up, then decay it to 0", paper=False)
    dropout: float = define_flag(0.0, "GPT-2's dropout", maximum=0.9, paper=0.1)
    freeze_embeddings: bool = define_flag(True, "do not train GPT-2's token vectors", paper=False)
    cut_vocabulary: bool = define_flag(True, "limit the softmax to the data's tokens", paper=False)
    mf_rank: int = define_flag(6, "initialise the ID vectors by an MF of this rank", paper=0)
    word_vectors: bool = define_flag(True, "initialise them from the reviews' words", paper=False)
    sentences: int = define_flag(
        -1, "to train on; 0 is all, -1 half (2,400 to 24,000)", minimum=-1, paper=0
    )

    def __post_init__(self) -> None:
        vars(self).update({k: str(v) for k, v in vars(self).items() if isinstance(v, Path)})
        self.recipe = self.recipe or ("paper" if self.data.lower() in data.TABLE_II else "default")
        for setting in fields(self):
            if getattr(self, setting.name) is None:
                setattr(self, setting.name, setting.metadata[self.recipe])
            check_setting(setting.name, getattr(self, setting.name), **setting.metadata)
        if self.rating_weight != 1 and self.weighting != "fixed":
            raise InputError(
                "--rating-weight needs --weighting fixed: uncertainty and kendall learn λ"
            )
        if self.mf_rank == 1:
            raise InputError("--mf-rank must be 0, or at least 2 to hold both biases, got 1")
        if self.keep_epoch > self.epochs:
            raise InputError(f"--keep-epoch must be at most --epochs, got {self.keep_epoch}")
        if self.resume and self.overwrite:
            raise InputError("choose one of --resume and --overwrite")
        name = Path(os.path.abspath(self.data)).name.split(".")[0]
        self.out = self.out or f"runs/{name}-{self.recipe}"

    def load_dataset(self) -> Dataset:
        options = data.ReadOptions(self.columns, self.encoding, self.min_reviews, self.zero)
        return data.load(self.data, self.data_dir, options)


# ---- The loop ----


def train_step(
    model: ForwardFunction, optimizer: torch.optim.Optimizer, batch: uxrec.Batch, precision: str
) -> Tensor:
    """Update GPT-2, the ID vectors and each λ on one batch. Return each task's loss."""
    with gpt2.autocast(batch.users.device, precision):
        losses = model(batch)  # Eqs. 4, 7 and 10
    losses.total.backward()
    optimizer.step()
    optimizer.zero_grad()
    return losses.tasks.detach()


class Run:
    """The paper's recipe on one device: `Run(Settings(recipe="paper")).fit()`."""

    def fit(self) -> None:
        """Section IV-B: train with early stopping, and leave the best epoch in model.pt."""
        self.set_up()  # builds the model and Adam, and restores a checkpoint under --resume
        while not self.should_stop():
            self.model.train()
            for rows in self.iterate_batches():
                self.set_learning_rate(self.get_lr_scale())
                task_losses = self.train_on_rows(rows)
                self.history.record_step(task_losses, len(rows))  # advances history.step
                if self.is_checkpoint_due():
                    self.save_checkpoint()
            self.end_epoch(self.validate())
            self.save_epoch()  # the log, the best weights, and a checkpoint if one is due

    def should_stop(self) -> bool:
        """Whether the last step is validated, or `patience` epochs have followed the best one."""
        epochs = self.history.epochs
        epochs_since_best = len(epochs) - self.history.get_best_epoch()
        is_complete = bool(epochs) and epochs[-1]["step"] == self.total_steps
        return is_complete or epochs_since_best >= self.settings.patience

    def iterate_batches(self) -> Iterator[np.ndarray]:
        """Shuffle the training rows for this epoch, and yield its remaining batches of them."""
        batch_size, epoch = self.settings.batch_size, len(self.history.epochs) + 1
        rows = np.random.default_rng([self.settings.seed, epoch]).permutation(
            self.sampled_parts["train"]
        )
        for step in range(self.history.step, min(epoch * self.steps_per_epoch, self.total_steps)):
            start = step % self.steps_per_epoch * batch_size
            yield rows[start : start + batch_size]

    def get_lr_scale(self) -> float:
        """1 in the paper. Under --decay, a linear warm-up and then a linear decay."""
        if not self.settings.decay:
            return 1.0
        step, total_steps = self.history.step, self.total_steps
        return min((step + 1) / (WARMUP_FRACTION * total_steps), 1 - step / total_steps)

    def set_learning_rate(self, scale: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * scale

    def train_on_rows(self, rows: np.ndarray, rank: int = 0) -> Tensor:
        """Run `train_step` on those records. `rank` is 0 unless several processes train."""
        batch = self.tokenized.batch(rows, self.checkpoint.vocabulary).to(self.device)
        # Dropout depends only on the step, so that a resumed run equals an uninterrupted one.
        with seed_torch(hash((self.settings.seed, self.history.step, rank)), self.device):
            return train_step(self.forward, self.optimizer, batch, self.precision)

    def validate(self) -> Json:
        """Score the validation part. The epoch with the least "loss" is the best one."""
        self.fill_cold_vectors()  # a no-op if every ID has a training record, as in the paper
        settings, predictor = self.settings, self.make_predictor()
        scores: Json = self.tokenized.evaluate(
            predictor, self.sampled_parts["validation"], settings.seed
        )
        tasks = ["text"] if settings.select == "text" else list(self.tokenized.tasks)
        if settings.rating_weight == 0:
            tasks = [task for task in tasks if task != "rating"]
        # The sum is unweighted, as in the authors' code.
        scores["loss"] = sum(scores[get_loss_key(task)] for task in tasks)
        self.history.check_finite(scores["loss"])
        return scores | self.collect_diagnostics(predictor)

    def end_epoch(self, validation: Json) -> None:
        """Log the epoch with the weighting that it used, then let the weighting update itself."""
        weighting, losses = self.model.weighting, self.history.get_mean_losses()
        lambdas, weights = weighting.lambdas, weighting.compute_weights(losses)
        self.history.record_epoch(validation, {"lambda": lambdas, "weight": weights})
        weighting.end_epoch(losses)  # a no-op under Eq. 10, whose λ Adam updates

    # ---- Set-up ----

    def __init__(self, settings: Settings) -> None:
        """Validate the settings and load the data. `set_up` does the expensive part."""
        self.settings, self.directory = settings, Path(settings.out)
        self.check_supported()
        check_output_directory(self.directory, allow_run=settings.resume or settings.overwrite)
        self.device = self.select_device()
        self.precision = gpt2.select_precision(self.device, settings.precision)
        log_info(
            f"{settings.recipe} recipe, {settings.model}, on {self.device} in {self.precision}"
        )
        self.dataset = dataset = settings.load_dataset()
        self.parts = dataset.split(settings.split)
        counts = f"{len(dataset.user_ids)} users, {len(dataset.item_ids)} items"
        log_info(f"{dataset.name}: {len(dataset.records)} records, {counts}")
        self.source, self.resume_key = hash_source(), self.make_resume_key()
        self.is_set_up = False

    def check_supported(self) -> None:
        settings = self.settings
        unsupported = {
            "the default recipe (add --recipe paper)": settings.recipe != "paper",
            "--mf-rank": settings.mf_rank,
            "--word-vectors": settings.word_vectors,
            "--overwrite": settings.overwrite,
            "torchrun": int(os.environ.get("WORLD_SIZE", 1)) > 1,
        }
        for feature, is_requested in unsupported.items():
            if is_requested:
                raise InputError(f"{feature} needs the package uxrec_extras/, and its ExtendedRun")

    def select_device(self) -> torch.device:
        return gpt2.select_device(self.settings.device)

    def set_up(self) -> None:
        """Build the tokens, the model and its optimiser, and restore them under --resume."""
        if self.is_set_up:
            return
        settings = self.settings
        config = gpt2.load_config(settings.model, settings.dropout)
        tokenizer = gpt2.load_tokenizer(settings.model)
        catalog = make_catalog(self.dataset, self.parts["train"])
        # The contents of model.pt. Its `state` is a copy of the best epoch's weights.
        self.checkpoint = uxrec.Checkpoint(config, settings.weighting, tokenizer, catalog)
        self.tokenized = TokenizedData(self.dataset, tokenizer, catalog)
        self.sampled_parts = subsample_parts(self.parts, settings.sentences, settings.seed)
        trained_users = self.dataset.users[self.get_trained_rows()]
        catalog.cold_users = np.setdiff1d(range(len(catalog.users)), trained_users).tolist()
        if settings.cut_vocabulary:
            self.checkpoint.vocabulary = self.tokenized.make_vocabulary(self.sampled_parts["train"])
        self.steps_per_epoch = math.ceil(len(self.sampled_parts["train"]) / settings.batch_size)
        self.total_steps = settings.epochs * self.steps_per_epoch
        self.total_steps = min(self.total_steps, settings.max_steps or self.total_steps)
        with seed_torch(settings.seed, self.device):
            self.model = self.make_model().to(self.device)
        self.user_tables, self.item_tables = self.find_id_parameters()
        if settings.init_from and not self.is_resuming():
            self.load_initial_weights(Path(settings.init_from))
        self.optimizer = self.make_optimizer()
        self.history = History(
            self.tokenized.tasks, self.total_steps, settings.keep_epoch, self.device
        )
        if self.is_resuming():
            self.restore_checkpoint()
        self.forward = self.make_forward()
        self.last_save_time, self.is_set_up = time.monotonic(), True

    def make_model(self) -> uxrec.UXRec:
        settings, dataset = self.settings, self.dataset
        lm = gpt2.GPT2.from_pretrained(settings.model, settings.dropout)
        lm.requires_grad_(not settings.freeze_lm)
        if settings.freeze_embeddings:
            lm.wte.requires_grad_(False)
        lambdas = [settings.rating_weight if task == "rating" else 1 for task in uxrec.TASKS]
        weighting = uxrec.UncertaintyLoss(len(uxrec.TASKS), settings.weighting, lambdas)
        counts = len(dataset.user_ids), len(dataset.item_ids)
        return uxrec.UXRec(lm, *counts, self.tokenized.eos, weighting)

    def get_trained_rows(self) -> np.ndarray:
        """Return the rows whose user and item vectors are trained, in this run or before it."""
        return (self.parts if self.settings.init_from else self.sampled_parts)["train"]

    def find_id_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        return uxrec.find_id_parameters(self.model, self.checkpoint.catalog)

    def load_initial_weights(self, directory: Path) -> None:
        """--init-from: load all the weights of the run in `directory` except its weighting's."""
        model, checkpoint = uxrec.read_model(directory)
        saved_key, key = read_resume_key(directory), self.resume_key
        saved, catalog = checkpoint.catalog, self.checkpoint.catalog
        saved_name, name = Path(saved_key["model"]).name, Path(key["model"]).name
        is_same_size = replace(checkpoint.config, dropout=key["dropout"]) == self.checkpoint.config
        differences = {
            "other user or item IDs": (saved.users, saved.items) != (catalog.users, catalog.items),
            f"--split {saved_key['split']}": saved_key["split"] != key["split"],
            "other records or index files": saved_key["data"] != key["data"],
            f"another model, {saved_key['model']}": saved_name != name or not is_same_size,
        }
        for description, differs in differences.items():
            if differs:
                raise InputError(f"--init-from {directory}: that run has {description}")
        model.weighting = self.model.weighting
        self.model.load_state_dict(model.state_dict())
        catalog.shift, catalog.scale = saved.shift, saved.scale  # the units of those weights

    def make_optimizer(self) -> torch.optim.Optimizer:
        id_tables, lr = [*self.user_tables, *self.item_tables], self.settings.lr
        others = [p for p in self.model.parameters() if p.requires_grad and p not in set(id_tables)]
        groups: list[dict[str, Any]] = [
            {"params": id_tables, "peak_lr": lr * self.settings.id_lr_factor},
            {"params": others, "peak_lr": lr},
        ]
        return torch.optim.Adam(groups, eps=self.settings.adam_eps, fused=True)

    def make_forward(self) -> ForwardFunction:
        return self.compile_if_requested(self.model)

    def compile_if_requested(self, model: ForwardFunction) -> ForwardFunction:
        """The shapes are dynamic, as B, T and N vary from batch to batch."""
        return torch.compile(model, dynamic=True) if self.settings.compile else model

    def make_predictor(self) -> uxrec.Predictor:
        return uxrec.Predictor(self.model, self.checkpoint, self.precision)

    # ---- Scoring ----

    @torch.no_grad()
    def fill_cold_vectors(self) -> None:
        """Give each ID that has no training record the mean of the trained vectors."""
        dataset, rows = self.dataset, self.get_trained_rows()
        for tables, ids in (self.user_tables, dataset.users), (self.item_tables, dataset.items):
            for table in tables:
                is_trained = torch.from_numpy(np.bincount(ids[rows], minlength=len(table)) > 0)
                if not is_trained.all():
                    table[~is_trained] = table[is_trained].mean(0)

    def collect_diagnostics(self, predictor: uxrec.Predictor) -> Json:
        """Return the entries of an epoch's log that do not affect training."""
        dataset, rows = self.dataset, self.sampled_parts["validation"]
        ratings = predictor.predict_ratings(dataset.users[rows], dataset.items[rows])
        entry: Json = {"rmse": metrics.rmse(dataset.ratings[rows], ratings)}
        rows = self.parts["validation"][:LOGGED_PAIRS]
        sentences = list(predictor.generate_sentences(dataset.users[rows], dataset.items[rows]))
        outputs = [metrics.words(sentence) for sentence in sentences]
        entry["usr"] = metrics.usr(outputs)
        entry["copied"] = metrics.copied(outputs, self.training_sentences)
        return entry | {"samples": sentences[:3]}

    @functools.cached_property
    def training_sentences(self) -> set[tuple[str, ...]]:
        return set(self.tokenized.words(self.parts["train"]))

    def fit_and_score(self) -> Json:
        """Train or resume, score the best epoch on the test set, and return metrics.json."""
        is_continuing = self.settings.resume or self.is_set_up
        if is_continuing and data.path_exists(self.directory / "metrics.json"):
            scores = read_scores(self.directory)
            self.check_resume_key(scores["resume_key"])
            log_info(f"{self.settings.out} is already finished")
            return scores
        self.fit()
        return self.score_best_epoch()

    def score_best_epoch(self) -> Json:
        history, best_epoch = self.history, self.history.get_best_epoch()
        metadata: Json = {"epochs": len(history.epochs), "best_epoch": best_epoch}
        metadata |= {"seconds": history.get_seconds(), "settings": asdict(self.settings)}
        metadata |= {"resume_key": self.resume_key, "source": self.source}
        log_info(f"scoring epoch {best_epoch} on the test set")
        del self.optimizer, self.forward  # frees Adam's state for decoding
        self.model.load_state_dict(self.checkpoint.state)
        self.model.prepare_for_inference(self.precision, self.checkpoint.vocabulary)
        test = self.predict_test_set()
        test.write_results(self.directory, metadata)
        (self.directory / "resume.pt").unlink(missing_ok=True)
        return test.scores | metadata

    def predict_test_set(self) -> HeldOut:
        test = HeldOut(self.tokenized, self.parts, "test", self.settings.seed)
        test.score_model(self.make_predictor())
        return test

    # ---- Checkpoints ----

    def is_checkpoint_due(self) -> bool:
        return time.monotonic() - self.last_save_time >= self.settings.save_every

    def save_epoch(self) -> None:
        """Write log.jsonl, model.pt if this epoch is the best, and resume.pt if it is due."""
        epochs, files = self.history.epochs, {}
        if self.history.is_at_best_epoch():
            state = self.model.state_dict()
            self.checkpoint.state = {key: t.to("cpu", copy=True) for key, t in state.items()}
            files["model.pt"] = self.checkpoint.to_dict()
        # resume.pt is three times the model's size, which would slow down a GPU's short epochs.
        is_long_epoch = (
            len(epochs) == 1 or epochs[-1]["seconds"] - epochs[-2]["seconds"] > SHORT_EPOCH_SECONDS
        )
        if is_long_epoch or self.is_checkpoint_due() or self.should_stop():
            self.save_checkpoint()
        self.write_checkpoint(files)

    def save_checkpoint(self) -> None:
        """Write resume.pt."""
        catalog = self.checkpoint.catalog
        contents = dict(
            resume_key=self.resume_key,
            source=self.source,
            progress=self.history.get_state(),
            scale=[catalog.shift, catalog.scale],
            state=self.model.state_dict(),
            best_state={} if self.history.is_at_best_epoch() else self.checkpoint.state,
            optimizer=self.optimizer.state_dict()["state"],
        )
        self.write_checkpoint({"resume.pt": contents})
        self.last_save_time = time.monotonic()

    def write_checkpoint(self, files: dict[str, Json]) -> None:
        """Write `files`, which maps names to contents, and then log.jsonl."""
        for name, contents in files.items():
            with write_atomically(self.directory / name) as file:
                torch.save({"uxrec_format": uxrec.FORMAT, **contents}, file)
        if self.history.epochs:
            write_lines(self.directory / "log.jsonl", map(json.dumps, self.history.epochs))

    def restore_checkpoint(self) -> None:
        if not data.path_exists(path := self.directory / "resume.pt"):
            raise OSError(f"{self.settings.out} has no resume.pt to continue from: change --out")
        saved, catalog = uxrec.read_contents(path), self.checkpoint.catalog
        self.check_resume_key(saved.get("resume_key", {}))
        uxrec.check_state_shapes(self.model, saved.get("state", {}), path)
        with uxrec.wrap_read_errors(path):
            self.model.load_state_dict(saved["state"])
            moments = {"state": saved["optimizer"]}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | moments)
            self.history.load_state(*saved["progress"])
            catalog.shift, catalog.scale = saved["scale"]
            if saved["source"] != self.source:
                self.source = f"{saved['source']}, then {self.source}"
        log_info(f"resuming at step {self.history.step}")
        if self.history.epochs:  # model.pt and log.jsonl may be older or newer than resume.pt
            self.checkpoint.state = self.find_best_state(saved)
            self.write_checkpoint({"model.pt": self.checkpoint.to_dict()})

    def find_best_state(self, saved: Json) -> dict[str, Tensor]:
        if self.history.is_at_best_epoch():
            return saved["state"]
        if "best_state" in saved:
            return saved["best_state"]
        return uxrec.read_contents(self.directory / "model.pt")["state"]  # format 4 or earlier

    def make_resume_key(self) -> Json:
        """Return everything that must be unchanged when the run resumes."""
        key = {k: v for k, v in asdict(self.settings).items() if k not in MAY_CHANGE_ON_RESUME}
        fingerprint = self.dataset.hash_split(self.parts).hexdigest()[:16]
        if key["init_from"]:
            key["init_from"] = self.hash_initial_weights(Path(key["init_from"]))
        return key | {"precision": self.precision, "processes": 1, "data": fingerprint}

    def hash_initial_weights(self, directory: Path) -> str:
        """Identify --init-from by content, so that it may be moved or deleted but not changed."""
        if data.path_exists(path := directory / "model.pt"):
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
        if self.is_resuming():
            return read_resume_key(self.directory).get("init_from") or "(missing)"
        raise InputError(f"--init-from must be a run directory with a model.pt, got {directory}")

    def is_resuming(self) -> bool:
        return self.settings.resume and find_run_file(self.directory) is not None

    def diff_resume_key(self, saved_key: Json) -> list[str]:
        """Describe each entry in which `saved_key` differs from this run's."""
        saved_key = ADDED_SETTINGS | saved_key
        return [
            f"{name} {saved_key.get(name, '(none)')} -> {self.resume_key.get(name, '(none)')}"
            for name in self.resume_key | saved_key
            if saved_key.get(name, "(none)") != self.resume_key.get(name, "(none)")
        ]

    def check_resume_key(self, saved_key: Json) -> None:
        if changes := ", ".join(self.diff_resume_key(saved_key)):
            advice = f". {CHANGED_DATA_ADVICE}" if changes.startswith("data ") else ""
            out = self.settings.out
            raise InputError(f"cannot resume {out}, as these changed: {changes}{advice}")


class History:
    """A run's progress: its step, its training time, and one log entry for each epoch."""

    def __init__(
        self, tasks: Sequence[str], total_steps: int, keep_epoch: int, device: torch.device
    ) -> None:
        self.tasks, self.total_steps, self.keep_epoch = tasks, total_steps, keep_epoch
        self.step = self.first_step = 0
        self.epochs: list[Json] = []  # the lines of log.jsonl
        self.sums = torch.zeros(len(tasks) + 1, device=device)  # this epoch's losses, then its rows
        self.earlier_seconds = 0.0  # before this process resumed the run
        self.start_time = self.last_report_time = time.monotonic()

    def record_step(self, task_losses: Tensor, row_count: int) -> None:
        self.step += 1
        self.sums[:-1] += task_losses * row_count
        self.sums[-1] += row_count
        if (now := time.monotonic()) - self.last_report_time >= 2 * data.PROGRESS_INTERVAL:
            self.last_report_time = now
            step_seconds = (now - self.start_time) / (self.step - self.first_step)
            remaining = data.format_duration((self.total_steps - self.step) * step_seconds)
            losses = self.format_tasks(self.get_mean_losses())
            log_info(
                f"step {self.step}/{self.total_steps}: {losses}, "
                f"{row_count / step_seconds:.0f} samples/s, at most {remaining} left"
            )

    def record_epoch(self, validation: Json, weighting: dict[str, Tensor]) -> None:
        """Append a log entry. Each tensor in `weighting` has one value per task."""
        entry = {"epoch": len(self.epochs) + 1, "step": self.step, **validation}
        by_task = {"train": self.get_mean_losses(), **weighting}
        for prefix, values in by_task.items():
            entry |= {f"{prefix}_{t}": v for t, v in zip(self.tasks, values.tolist(), strict=True)}
        self.epochs.append(entry | {"seconds": self.get_seconds()})
        self.sums.zero_()
        task_values = (f"{name} {self.format_tasks(values)}" for name, values in by_task.items())
        scores = {key: value for key, value in validation.items() if key != "samples"}
        log_info(
            f"epoch {entry['epoch']}: {'; '.join(task_values)}",
            f"  validation {format_scores(scores)}",
            *(f"  > {sample}" for sample in validation["samples"]),
        )

    def format_tasks(self, values: Tensor) -> str:
        return format_scores(dict(zip(self.tasks, values.tolist(), strict=True)))

    def get_best_epoch(self) -> int:
        """Return the epoch with the least validation loss, from 1; 0 before the first one ends."""
        if self.keep_epoch or not self.epochs:
            return min(self.keep_epoch, len(self.epochs))
        return min(self.epochs, key=lambda entry: entry["loss"])["epoch"]

    def is_at_best_epoch(self) -> bool:
        """Whether no step has followed the end of the best epoch."""
        return bool(self.epochs) and self.epochs[self.get_best_epoch() - 1]["step"] == self.step

    def get_mean_losses(self) -> Tensor:
        """Return this epoch's training losses so far. This synchronises with the device."""
        self.check_finite(self.sums.sum().item())
        return self.sums[:-1] / self.sums[-1].clamp(min=1)

    def check_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            best_epoch = self.get_best_epoch()
            model_status = (
                f"model.pt keeps epoch {best_epoch}" if best_epoch else "no model was saved"
            )
            raise InputError(
                f"the loss is not finite at step {self.step}: lower --lr; {model_status}"
            )

    def get_seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.start_time

    def get_state(self) -> tuple[int, float, list[Json], Tensor]:
        self.check_finite(self.sums.sum().item())  # so that a diverged run is never saved
        return self.step, self.get_seconds(), self.epochs, self.sums

    def load_state(self, step: int, seconds: float, epochs: list[Json], sums: Tensor) -> None:
        self.step = self.first_step = step
        self.earlier_seconds, self.epochs = seconds, epochs
        self.sums.copy_(sums)


def format_scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in scores.items())


@contextmanager
def seed_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators inside the block, and restore the caller's state after it."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield


# ---- The data as the model reads it, and held-out scores ----

AUTO_SENTENCE_RANGE = 2400, 24_000  # the bounds of --sentences -1
POSITIVE_RATING_FRACTION = 0.625  # a rating this far up the scale is positive: 3.5 of 1 to 5
RETAINED_TOKENS = 2048  # GPT-2's first tokens are its most frequent, and stay in a cut vocabulary
LOGGED_PAIRS = 200  # validation pairs that get a sentence after each epoch, for the log
BITS_PAIRS = 1024  # the sample size for item_bits and user_bits


def subsample_parts(parts: Parts, sentence_count: int, seed: int) -> Parts:
    """Apply --sentences to the training rows, and keep the validation rows at an eighth of them."""
    if sentence_count == 0:
        return parts
    if sentence_count < 0:
        sentence_count = int(np.clip(len(parts["train"]) // 2, *AUTO_SENTENCE_RANGE))
    counts = {"train": sentence_count, "validation": sentence_count // 8 + 1}
    return parts | {
        part: np.random.default_rng(seed).permutation(parts[part])[:count]
        for part, count in counts.items()
    }


def make_catalog(dataset: Dataset, train_rows: np.ndarray) -> uxrec.Catalog:
    """Held-out records contribute only their IDs, so that their items are not recommended."""
    reviewed, ratings = dataset.list_reviewed_items(), dataset.collect_ratings(train_rows)
    low, high = float(dataset.ratings[train_rows].min()), float(dataset.ratings[train_rows].max())
    mean = float(ratings.values[ratings.train].mean())
    return uxrec.Catalog(
        users=dataset.user_ids,
        items=dataset.item_ids,
        guests=list(reviewed)[len(dataset.user_ids) :],
        reviewed=list(reviewed.values()),
        reviews=np.bincount(dataset.items[train_rows], minlength=len(dataset.item_ids)).tolist(),
        lowest=low,
        highest=high,
        liked=min(
            low + POSITIVE_RATING_FRACTION * (high - low), max(mean, low)
        ),  # or the mean, if lower
    )


class TokenizedData:
    """A data set's records as tokens."""

    def __init__(
        self, dataset: Dataset, tokenizer: tiktoken.Encoding, catalog: uxrec.Catalog
    ) -> None:
        self.dataset, self.tokenizer, self.catalog = dataset, tokenizer, catalog
        self.eos, self.tasks = tokenizer.eot_token, uxrec.TASKS
        if len(set(self.tasks)) < len(self.tasks):
            raise InputError(f"the names in uxrec.TASKS must be distinct, got {self.tasks}")
        self.tokens = dataset.tokenize(tokenizer.encode_ordinary, uxrec.MAX_TOKENS, self.eos)
        self.word_cache: dict[int, tuple[str, ...]] = {}

    def batch(self, rows: np.ndarray, vocabulary: Sequence[int] = ()) -> uxrec.Batch:
        users, items, catalog = self.dataset.users[rows], self.dataset.items[rows], self.catalog
        ratings = (self.dataset.ratings[rows] - catalog.shift) / catalog.scale  # 0 and 1: the paper
        tokens = np.pad(self.tokens[rows], ((0, 0), (0, 1)), constant_values=self.eos)
        batch = uxrec.make_batch(users, items, ratings, tokens, self.eos)
        return batch._replace(vocabulary=torch.tensor(vocabulary)) if vocabulary else batch

    def make_vocabulary(self, rows: np.ndarray) -> list[int]:
        """Return the sorted tokens of `rows`, with GPT-2's most frequent ones and EOS."""
        retained = [*range(min(RETAINED_TOKENS, self.tokenizer.n_vocab)), self.eos]
        return np.union1d(self.tokens[rows], retained).tolist()

    def get_reference(self, row: int) -> str:
        """Return a record's sentence, truncated to MAX_TOKENS."""
        sentence = self.dataset.records[row].sentence
        if self.tokens[row, -1] == self.eos and sentence.isascii():  # decoding would return it
            return sentence.strip()
        tokens = [*self.tokens[row].tolist(), self.eos]
        return gpt2.decode(self.tokenizer, tokens[: tokens.index(self.eos)])

    def words(self, rows: np.ndarray) -> list[tuple[str, ...]]:
        """Return the references of `rows`, split into words for scoring."""
        cache = self.word_cache
        uncached_rows = [row for row in rows.tolist() if row not in cache]
        for row in track_progress(uncached_rows, "splitting words"):
            cache[row] = tuple(metrics.words(self.get_reference(row)))
        return [cache[row] for row in rows.tolist()]

    @torch.no_grad()
    def evaluate(self, predictor: uxrec.Predictor, rows: np.ndarray, seed: int) -> dict[str, float]:
        """Return each task's mean loss, the perplexity, and the information in each ID vector.

        `item_bits` is the mean increase of a sentence's negative log-likelihood, in bits, when
        its item is replaced by a random other one. `user_bits` is the same for its user.
        """
        dataset, model, device = self.dataset, predictor.model.eval(), predictor.device
        rng = np.random.default_rng(seed)
        rows = rng.permutation(rows)
        other_items = sample_other_ids(dataset.items[rows], len(dataset.item_ids), rng)
        other_users = sample_other_ids(dataset.users[rows], len(dataset.user_ids), rng)
        task_sums = torch.zeros(len(self.tasks), device=device)
        nll, token_count, item_nats, user_nats = torch.zeros(4, device=device)
        batch_size = get_evaluation_batch_size(device)
        starts = range(0, len(rows), batch_size)
        with gpt2.autocast(device, predictor.precision):
            for start in track_progress(starts, "measuring losses, in batches"):
                span = slice(start, start + batch_size)
                batch = self.batch(rows[span]).to(device)
                losses = model(batch)
                task_sums += losses.tasks * len(batch.users)
                nll += losses.nll.sum()
                token_count += batch.lengths.sum()
                if start < BITS_PAIRS:
                    item_swapped = batch._replace(items=batch.items.new_tensor(other_items[span]))
                    user_swapped = batch._replace(users=batch.users.new_tensor(other_users[span]))
                    item_nats += (model(item_swapped).nll - losses.nll).sum()
                    user_nats += (model(user_swapped).nll - losses.nll).sum()
        sums, swap_count = task_sums.tolist(), min(len(rows), BITS_PAIRS)
        keys = map(get_loss_key, self.tasks)
        return {key: total / len(rows) for key, total in zip(keys, sums, strict=True)} | {
            "ppl": (nll / token_count).exp().item(),
            "item_bits": item_nats.item() / swap_count / math.log(2),
            "user_bits": user_nats.item() / swap_count / math.log(2),
        }


def get_evaluation_batch_size(device: torch.device) -> int:
    """Return a divisor of BITS_PAIRS. The logits of 128 sentences take up to 1 GB."""
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return 1024 if memory > 32e9 else 512 if memory > 15e9 else 128


def get_loss_key(task: str) -> str:
    """Return the key of a task's held-out loss. An added task's cannot collide with a metric's."""
    return task if task in ("text", "rating") else f"{task}_loss"


def sample_other_ids(ids: np.ndarray, id_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random different ID for each of `ids`, by adding an offset of 1 to id_count - 1."""
    return (ids + rng.integers(1, max(id_count, 2), len(ids))) % id_count


class HeldOut:
    """The test or validation part: one system's predictions for it, and their scores."""

    def __init__(self, tokenized: TokenizedData, parts: Parts, part: str, seed: int) -> None:
        self.tokenized, self.parts, self.part, self.seed = tokenized, parts, part, seed
        self.rows, self.dataset = parts[part], tokenized.dataset
        records, items = self.dataset.records, self.dataset.items.tolist()
        references = tokenized.words(np.arange(len(records)))
        features = [record.feature for record in records]
        self.scorer = metrics.TextScorer(references, items, features, parts, part)
        held_out = [records[row] for row in self.rows]
        self.predictions: list[Json] = [
            {"user": record.user, "item": record.item, "true_rating": record.rating}
            | {"feature": record.feature, "reference": tokenized.get_reference(row)}
            for row, record in zip(self.rows, held_out, strict=True)
        ]
        training = {(records[row].user, records[row].sentence) for row in parts["train"]}
        duplicate_count = sum((record.user, record.sentence) in training for record in held_out)
        self.scores: Json = {
            "data": self.dataset.name,
            "part": part,
            "seen": duplicate_count / len(held_out),
        }
        self.scores |= {"n": len(held_out), "controls": {}}
        id_columns = self.dataset.users, self.dataset.items
        is_trained = [np.isin(ids[self.rows], ids[parts["train"]]) for ids in id_columns]
        if cold_count := int((~np.logical_and(*is_trained)).sum()):
            self.scores["cold_pairs"] = cold_count

    def score_model(self, predictor: uxrec.Predictor, sampler: uxrec.Sampler | None = None) -> None:
        pairs = self.dataset.users[self.rows], self.dataset.items[self.rows]
        description = f"generating sentences for the {self.part} set"
        sentences = predictor.generate_sentences(*pairs, sampler=sampler)
        sentences = track_progress(sentences, description, len(self.rows), predictor.batch_size)
        self.score_sentences(list(sentences))
        self.score_ratings(predictor.predict_ratings(*pairs).tolist())
        losses = self.tokenized.evaluate(predictor, self.rows, self.seed)
        del losses["text"], losses["rating"]  # ppl and rmse report these
        self.scores |= losses

    def score_sentences(self, sentences: Sequence[str]) -> None:
        outputs = [metrics.words(sentence) for sentence in sentences]
        self.scores |= self.scorer.score_outputs(outputs)
        if mismatch := metrics.describe_style_mismatch(self.scorer.references, outputs):
            self.scores["style_mismatch"] = mismatch
        self.scores["constant_sentence"] = " ".join(self.scorer.constant)
        self.scores["controls"] |= self.scorer.score_controls(outputs, self.seed)
        for prediction, sentence in zip(self.predictions, sentences, strict=True):
            prediction["text"] = prediction["generated"] = sentence

    def score_ratings(self, ratings: Sequence[float]) -> None:
        users, items, values, train_rows = self.dataset.collect_ratings(self.parts["train"])
        self.scores |= metrics.score_ratings(self.dataset.ratings[self.rows], ratings)
        parts = self.parts | {"train": train_rows}
        controls = metrics.score_rating_controls(users, items, values, parts, self.part)
        self.scores["controls"] |= controls
        for prediction, rating in zip(self.predictions, ratings, strict=True):
            prediction["rating"] = rating

    def write_results(self, directory: Path, metadata: Json) -> None:
        if "generated" in self.predictions[0]:  # another system may predict only ratings
            texts = (t for p in self.predictions for t in (p["reference"], p["generated"], ""))
            lines = (data.escape_controls(" ".join(metrics.words(text))) for text in texts)
            write_lines(directory / "generated.txt", lines)
        write_lines(directory / "predictions.jsonl", map(json.dumps, self.predictions))
        write_lines(directory / "metrics.json", [json.dumps(self.scores | metadata, indent=1)])


def format_demo_grid(
    predictor: uxrec.Predictor, user_count: int = 4, item_count: int = 3
) -> list[str]:
    """Tabulate demo outputs: the hotel's trait changes along a row, and the trip down a column."""
    catalog, names = predictor.catalog, [f"hotel{index}" for index in range(item_count)]
    header = " " * 8 + "".join(f"{name:48}" for name in names)
    lines = ["", "the model's own sentences and ratings:", header]
    items = np.array([catalog.items.index(name) for name in names])
    for user in range(user_count):
        pairs = np.full(item_count, user), items
        ratings, sentences = predictor.predict_ratings(*pairs), predictor.generate_sentences(*pairs)
        cells = (f"{r:.1f} {text:43} " for r, text in zip(ratings, sentences, strict=True))
        lines.append(f"{catalog.users[user]:8}" + "".join(cells))
    return [line.rstrip() for line in lines]


# ---- A run's files ----

# These settings either do not affect a run's numbers, or are covered by the data's fingerprint.
READ_SETTINGS = ("data_dir", "columns", "encoding", "min_reviews", "zero")
MAY_CHANGE_ON_RESUME = (
    *READ_SETTINGS,
    *"device compile out resume overwrite save_every".split(),
)
ADDED_SETTINGS = dict(
    init_from="", keep_epoch=0, adam_eps=1e-8
)  # format 4's runs have these values
SHORT_EPOCH_SECONDS = 60
REPLACE_RETRIES = 60  # one per second
# metrics.json marks a finished run, so it is written last and removed first.
RUN_FILES = "metrics.json resume.pt model.pt log.jsonl generated.txt predictions.jsonl".split()
SOURCE_PATTERNS = "uxrec.py gpt2.py metrics.py data.py train.py uxrec_extras/**/*.py".split()
CHANGED_DATA_ADVICE = (
    "Give the run's own data, split and reading flags. If it was trained on a review file that has "
    "not changed, then another release of uxrec or Python read it differently: run `data.py FILE "
    "--out DIR` with that release, and give --data DIR"
)


def find_run_file(directory: Path) -> str | None:
    return next((name for name in RUN_FILES if data.path_exists(directory / name)), None)


def check_output_directory(directory: Path, allow_run: bool = False) -> None:
    """Raise now, and not after training, if `directory` holds a run or is not writable."""
    if not allow_run and (name := find_run_file(directory)):
        advice = "add --resume or --overwrite, or change --out"
        raise OSError(f"{directory} already has {name}: {advice}")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(f"cannot write to {directory}: {error.strerror}") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` once it is flushed to the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(partial, path)
    except (OSError, RuntimeError) as error:  # torch.save wraps the cause in a RuntimeError
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise OSError(f"could not write {path}: {error.__context__ or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source`. On Windows this fails while another process has `target` open, so retry."""
    for _ in range(REPLACE_RETRIES if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(1)
    source.replace(target)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with write_atomically(path) as file:
        file.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)


def read_scores(directory: Path) -> Json:
    if not data.path_exists(path := directory / "metrics.json"):
        raise InputError(f"{directory} holds no finished run: it has no metrics.json")
    scores = gpt2.read_json(path)
    if isinstance(scores, dict) and "identity" in scores:
        data.require_extras(f"{directory} is from release 0.3.0 or earlier, and opening it")
        scores = migrate.upgrade_scores(scores)
    keys = ("resume_key", "settings", "controls")
    if not (isinstance(scores, dict) and all(isinstance(scores.get(key), dict) for key in keys)):
        raise InputError(f"{path} was not written by a uxrec run")
    return scores


def read_resume_key(directory: Path) -> Json:
    """Return the resume key of a finished or an unfinished run."""
    if data.path_exists(path := directory / "resume.pt"):
        return uxrec.read_contents(path)["resume_key"]
    return read_scores(directory)["resume_key"]


def hash_source(*extra_patterns: str) -> str:
    """Return a digest of the source files that determine a run's numbers."""
    digest = hashlib.sha256()
    for pattern in (*SOURCE_PATTERNS, *extra_patterns):
        for file in sorted(Path(__file__).parent.glob(pattern)):
            if file.parent.name != "tests":
                digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]


# ---- The command line ----

MEMORY_ADVICE = "lower --batch-size, or choose a smaller --model"


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_setting(name: str, value: Any, **metadata: Any) -> None:
    flag, choices = format_flag(name), metadata["choices"]
    minimum, maximum = metadata.get("minimum", 0), metadata.get("maximum", 1e18)
    if choices and value not in (metadata["default"], *choices):
        raise InputError(f"{flag} must be one of {choices}, got {value!r}")
    if not isinstance(value, str) and not minimum <= value <= maximum:
        bound = f"at most {maximum}" if value > maximum else f"at least {minimum}"
        raise InputError(f"{flag} must be {bound}, got {value}")


def add_setting_flags(parser: argparse.ArgumentParser, exclude: Sequence[str] = ()) -> None:
    """Add a flag for each setting. One that is not given is absent from the parsed arguments."""
    for setting in (setting for setting in fields(Settings) if setting.name not in exclude):
        metadata = setting.metadata
        default, help_text = metadata["default"], metadata["help"]
        if default != "":
            paper = f"; paper: {metadata['paper']}" if "paper" in metadata else ""
            help_text += f" (default: {default}{paper})"
        options: Json = dict(type=type(default), choices=metadata["choices"] or None)
        if isinstance(default, bool):
            is_negatable = "paper" in metadata
            options = dict(action=argparse.BooleanOptionalAction if is_negatable else "store_true")
        flag = format_flag(setting.name)
        parser.add_argument(flag, help=help_text, default=argparse.SUPPRESS, **options)


def parse_flags(argv: list[str] | None) -> Json:
    """Return only the flags that were given."""
    description = "Train a model that rates items and explains why, then score it on the test set."
    parser = argparse.ArgumentParser(description=description, argument_default=argparse.SUPPRESS)
    add_setting_flags(parser)
    scoring = parser.add_argument_group("scoring without training")
    score_help = "a finished run or, with --data, a file of another system's predictions"
    scoring.add_argument("--score", type=Path, metavar="PATH", help=score_help)
    scoring.add_argument("--part", choices=data.PARTS[1:], help="(default: test)")
    temperature_help = "sample a run's sentences, repeatably by --seed (default: 0, greedy)"
    scoring.add_argument("--temperature", type=float, metavar="T", help=temperature_help)
    columns_help = "that file's columns: user=NAME,item=...,text=...,rating=..."
    scoring.add_argument("--prediction-columns", metavar="COLUMNS", help=columns_help)
    flags = vars(parser.parse_args(argv))
    for name in flags.keys() & {"part", "temperature", "prediction_columns"}:
        if "score" not in flags:
            parser.error(f"{format_flag(name)} needs --score")
    return flags


def main(argv: list[str] | None = None) -> None:
    flags, run_class = parse_flags(argv), Run
    if data.has_extras():  # the default recipe, torchrun, locks, --overwrite and older formats
        run_class = extended.ExtendedRun
        devices.keep_freed_memory()
    interrupt_message = "stopped; --resume continues from the last checkpoint"
    with data.handle_cli_errors(MEMORY_ADVICE, interrupt_message, uxrec.is_out_of_memory):
        if "score" in flags:
            data.require_extras("--score")
            lines = metrics.format_table(rescore.score_path(flags.pop("score"), **flags))
        else:
            run = run_class(Settings(**flags))
            if not (scores := run.fit_and_score()):  # under torchrun, only rank 0 has them
                return
            log_info(f"the run is in {run.settings.out}")
            lines = metrics.format_table(scores)
            if run.settings.data == "demo" and run.is_set_up:
                lines += format_demo_grid(run.make_predictor())
        print(*map(data.escape_unprintable, lines), sep="\n")


if __name__ == "__main__":
    sys.modules["train"] = sys.modules[__name__]  # so that `import train` gives these same classes
    main()
