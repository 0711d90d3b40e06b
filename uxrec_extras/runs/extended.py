"""`train.Run` with the default recipe, torchrun, locks, --overwrite and older formats.

This is the class that `python train.py` uses when the package is present. The loop, `fit`, is
inherited unchanged.
"""

import json
from contextlib import suppress

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import gpt2
import train
import uxrec
from data import Dataset, Parts
from train import Json
from uxrec_extras import devices
from uxrec_extras.recommend import finish, start
from uxrec_extras.reviews.dataset import ReviewDataset
from uxrec_extras.runs import directory, distributed, migrate


class ExtendedRun(train.Run):
    def __init__(self, settings: train.Settings) -> None:
        self.rank, self.world_size = 0, distributed.get_world_size()
        self.initialises_vectors = bool(settings.mf_rank or settings.word_vectors)
        self.is_paper_recipe = settings.recipe == "paper" and not self.initialises_vectors
        super().__init__(settings)
        self.out = self.directory  # `directory` becomes a subdirectory while a run is replaced
        replacement = self.out / directory.REPLACEMENT
        if settings.resume and not (replacement / "metrics.json").exists():
            with suppress(OSError):
                saved_key = gpt2.read_json(replacement / directory.RESUME_KEY_FILE)
                self.directory = self.out if self.diff_resume_key(saved_key) else replacement

    def check_supported(self) -> None:
        """Every setting is supported."""

    # ---- The default recipe ----

    def make_model(self) -> uxrec.UXRec:
        settings, dataset, checkpoint = self.settings, self.dataset, self.checkpoint
        id_count = len(dataset.user_ids) + len(dataset.item_ids)
        devices.check_memory(self.device, id_count, checkpoint.config.n_embd)
        if not self.is_paper_recipe:
            start.standardise_ratings(checkpoint.catalog, dataset, self.parts["train"])
        finish.add_reviews(checkpoint, dataset, self.parts, reasons=settings.recipe == "default")
        model = super().make_model()
        if self.initialises_vectors and not settings.init_from:
            start.initialise_vectors(model, checkpoint, dataset, self.parts, settings)
        return model

    def get_trained_rows(self) -> np.ndarray:
        return self.parts["train"] if self.initialises_vectors else super().get_trained_rows()

    def predict_test_set(self) -> train.HeldOut:
        test, settings = super().predict_test_set(), self.settings
        recommender = finish.calibrate(
            self.model, self.checkpoint, self.dataset, self.parts, self.precision, settings.seed
        )
        self.write_checkpoint({"model.pt": self.checkpoint.to_dict()})
        finish.score_recommender(recommender, test)
        return test

    # ---- Locks and --overwrite ----

    def fit_and_score(self) -> Json:
        """Under torchrun, only rank 0 writes files and returns scores."""
        if self.rank > 0:
            super().fit_and_score()
            return {}
        with directory.lock_output_directory(self.out):
            directory.commit_replacement(self.out)  # an earlier run may have been killed in this
            # Another run may have finished here since `__init__` checked.
            train.check_output_directory(self.out, self.settings.resume or self.settings.overwrite)
            scores = super().fit_and_score()
            directory.commit_replacement(self.out)
        return scores

    def set_up(self) -> None:
        is_replacing = self.settings.overwrite and train.find_run_file(self.out)
        if is_replacing and self.rank == 0 and not self.is_set_up:
            directory.create_replacement(self.out, self.resume_key)
            self.directory = self.out / directory.REPLACEMENT
        super().set_up()

    # ---- Older formats ----

    def make_resume_key(self) -> Json:
        key = super().make_resume_key() | {"processes": self.world_size}
        if self.is_paper_recipe:
            return key
        digest = self.dataset.hash_split(self.parts)  # the default recipe also reads these:
        dropped = self.dataset.dropped if isinstance(self.dataset, ReviewDataset) else []
        digest.update(json.dumps(dropped).encode())
        for record in self.dataset.records:
            digest.update(ascii(record.review).encode())
        return key | {"reviews": digest.hexdigest()[:16]}

    def diff_resume_key(self, saved_key: Json) -> list[str]:
        if saved_key.get("data") != self.resume_key["data"]:
            if has_fingerprint(self.dataset, self.parts, saved_key.get("data")):
                saved_key = saved_key | {"data": self.resume_key["data"]}
        return super().diff_resume_key(migrate.upgrade_resume_key(saved_key, self.resume_key))

    # ---- torchrun ----

    def select_device(self) -> torch.device:
        devices.check_gpu(self.settings.device)
        device = super().select_device()
        if self.world_size > 1:
            device, self.rank = distributed.init_process_group(device)
        return device

    def make_forward(self) -> train.ForwardFunction:
        if self.world_size == 1:
            return super().make_forward()
        self.sharded_model = distributed.ShardedModel(self.model, self.compile_if_requested)
        return self.sharded_model

    def train_on_rows(self, rows: np.ndarray, rank: int = 0) -> Tensor:
        if self.world_size == 1:
            return super().train_on_rows(rows)
        model = self.sharded_model
        shard, model.loss_scale = distributed.shard_rows(rows, self.rank, self.world_size)
        return model.reduce_losses(super().train_on_rows(shard, self.rank))

    def validate(self) -> Json:
        """Every rank takes rank 0's scores, so that all of them stop at the same epoch."""
        scores = super().validate()
        return scores if self.world_size == 1 else distributed.broadcast_from_rank_0(scores)

    def write_checkpoint(self, files: dict[str, Json]) -> None:
        if self.rank == 0:
            super().write_checkpoint(files)

    def score_best_epoch(self) -> Json:
        if self.world_size > 1:
            del self.sharded_model
            dist.destroy_process_group()
        return super().score_best_epoch() if self.rank == 0 else {}


def has_fingerprint(dataset: Dataset, parts: Parts, fingerprint: str | None) -> bool:
    """On Windows, formats 2 and 3 hashed a split's row indices as 32-bit integers."""
    digests = (dataset.hash_split(parts, dtype) for dtype in ("<i8", "<i4"))
    return any(digest.hexdigest()[:16] == fingerprint for digest in digests)
