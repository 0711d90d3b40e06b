"""`train.py --score`: a finished run's table again, or the same table for another system."""

import re
from pathlib import Path
from typing import Any

import numpy as np

import data
import gpt2
import metrics
import train
import uxrec
from data import InputError
from train import HeldOut, Json
from uxrec_extras.recommend import finish
from uxrec_extras.reviews.dataset import ReviewDataset
from uxrec_extras.reviews.predictions import COLUMNS_FLAG, read_predictions
from uxrec_extras.runs.extended import has_fingerprint

DATA_SETTINGS = (*train.READ_SETTINGS, "data", "split", "seed")
REFERENCE_FRACTION = 0.9  # a column is the references if this many of its texts contain theirs


def restore_settings(scores: Json, **flags: Any) -> train.Settings:
    """Return the settings that locate a finished run's data, overridden by `flags`."""
    saved = {name: value for name, value in scores["settings"].items() if name in DATA_SETTINGS}
    return train.Settings(**saved | flags)


def score_path(path: Path, part: str = "test", **flags: Any) -> Json:
    """Score a run directory or a predictions file. The flag `out` is a new output directory."""
    if not data.path_exists(path):
        raise OSError(f"{path} does not exist")
    if "out" in flags:
        train.check_output_directory(Path(flags["out"]))
    held_out, metadata = (score_run if path.is_dir() else score_file)(path, part, **flags)
    if "out" in flags:
        held_out.write_results(Path(flags["out"]), metadata)
    return held_out.scores


def score_run(run: Path, part: str, temperature: float = 0, **flags: Any) -> tuple[HeldOut, Json]:
    allowed = (*train.MAY_CHANGE_ON_RESUME, "data", "precision", "seed")
    if disallowed_flags := [train.format_flag(name) for name in flags if name not in allowed]:
        raise InputError(f"--score takes the run's own settings, so omit {disallowed_flags[0]}")
    saved = train.read_scores(run)
    precision = saved["resume_key"].get("precision", "auto")
    settings = restore_settings(saved, **{"precision": precision} | flags)
    dataset = settings.load_dataset()
    parts = dataset.split(settings.split)
    if not has_fingerprint(dataset, parts, saved["resume_key"].get("data")):
        advice = train.CHANGED_DATA_ADVICE
        raise InputError(f"{settings.data} does not hold the records of {run}. {advice}")
    recommender = uxrec.load(run, settings.device, settings.precision)
    try:
        sampler = uxrec.Sampler(temperature, settings.seed, recommender.predictor.device)
    except ValueError as error:
        raise InputError(f"--{error}") from error
    tokenized = train.TokenizedData(dataset, recommender.tokenizer, recommender.catalog)
    held_out = HeldOut(tokenized, parts, part, settings.seed)
    held_out.score_model(recommender.predictor, sampler)
    finish.score_recommender(recommender, held_out)
    if temperature:
        held_out.scores["temperature"] = temperature
    overrides = {"data": settings.data, "seed": settings.seed}
    return held_out, {"settings": saved["settings"] | overrides, "resume_key": saved["resume_key"]}


def score_file(
    file: Path, part: str, prediction_columns: str = "", **flags: Any
) -> tuple[HeldOut, Json]:
    """Score a table that has a user, an item, and a text or a rating or both for each pair."""
    if "data" not in flags:
        raise InputError(f"{file} is not a run directory. To score it as predictions, add --data")
    if "temperature" in flags:
        raise InputError(f"--temperature needs a run directory, and {file} is a file")
    settings = train.Settings(**flags)
    dataset = settings.load_dataset()
    if settings.columns and (dataset.index_directory or not isinstance(dataset, ReviewDataset)):
        raise InputError(
            f"--columns is for a review file in --data. For the columns of {file}, use "
            f"{COLUMNS_FLAG} {settings.columns}"
        )
    parts, tokenizer = dataset.split(settings.split), gpt2.load_tokenizer(settings.model)
    catalog = train.make_catalog(dataset, parts["train"])
    held_out = HeldOut(train.TokenizedData(dataset, tokenizer, catalog), parts, part, settings.seed)
    predictions = read_predictions(file, prediction_columns, settings.encoding)
    records = [dataset.records[row] for row in held_out.rows]

    def align_with_records[T](outputs: dict[tuple[str, str], T], role: str) -> list[T]:
        if missing := [record for record in records if record[:2] not in outputs]:
            raise InputError(
                f"{file} lacks a {role} for {len(missing)} of the {len(records)} {part} pairs of "
                f"split {settings.split}, such as user {missing[0].user!r} with item "
                f"{missing[0].item!r}"
            )
        return [outputs[record[:2]] for record in records]

    true_columns = {}  # by role, the columns that hold the data's own values
    if predictions.texts is not None:
        texts = align_with_records(predictions.texts, "text")
        texts = metrics.remove_special_tokens(texts, texts)[1]
        if are_references(texts, [p["reference"] for p in held_out.predictions]):
            true_columns["text"] = predictions.column_names["text"]
        held_out.score_sentences(texts)
    if predictions.ratings is not None:
        ratings = np.array(align_with_records(predictions.ratings, "rating"))
        if np.ptp(ratings) > 0 and np.allclose(ratings, dataset.ratings[held_out.rows]):
            true_columns["rating"] = predictions.column_names["rating"]
        held_out.score_ratings(ratings.clip(catalog.lowest, catalog.highest).tolist())
    if true_columns:
        raise InputError(
            f"{file}: the true values, not predictions, are in "
            f"{' and '.join(map(repr, true_columns.values()))}. Name the predictions' columns "
            f"with {COLUMNS_FLAG} {','.join(f'{role}=NAME' for role in true_columns)}"
        )
    saved_settings = {name: getattr(settings, name) for name in DATA_SETTINGS}
    return held_out, {"settings": saved_settings, "resume_key": {}}


def are_references(texts: list[str], references: list[str]) -> bool:
    """Whether nearly all `texts` contain their reference, in any case or punctuation."""

    def normalise_text(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    pairs = zip(map(normalise_text, texts), map(normalise_text, references), strict=True)
    match_count = sum(bool(reference) and reference in text for text, reference in pairs)
    return match_count >= REFERENCE_FRACTION * len(texts)
