"""The paper's data (section IV-A): its layout, its 8:1:1 splits, and a synthetic demo.

    python data.py DATA [--json] [--out DIR]       # Table II's statistics

The layout is `reviews.pickle`, a list of records, beside directories 1 to 5 that each hold
train.index, validation.index and test.index. The console output that all commands share is at
the end of this file.
Shapes: R records, T positions.
"""

import argparse
import functools
import hashlib
import html
import http.client
import http.cookiejar
import io
import json
import math
import os
import pickle
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# Only `read_dataset` uses the package, for files that are not the paper's.
lazy from uxrec_extras.reviews import dataset as review_dataset
lazy from uxrec_extras.reviews import records as review_files

PARTS = ("train", "validation", "test")
SPLITS = (1, 2, 3, 4, 5)  # the paper's
ALL_SPLITS = tuple(range(11))  # other sets number theirs from 0, or have ten
MIN_RECORDS = 10  # so that a tenth of them is at least one
MAX_BYTES = 8 * 2**30  # in a file, decompressed
MAX_CHARACTERS = 100_000  # in one field of a record
MAX_INTEGER_BITS = 1024
MAX_RATING = 1e9
ZERO_INTERPRETATIONS = ("rating", "unrated")
type DatasetPath = Path | zipfile.Path  # on the disk, or inside a zip
type Parts = dict[str, np.ndarray]  # the row indices of each of PARTS


class Record(NamedTuple):
    user: str
    item: str
    rating: float
    feature: str
    opinion: str
    sentence: str
    sentiment: int
    mentions: str = ""  # the features in the whole review, if the layout has them
    review: str = ""  # the whole review, one sentence per line, if the layout has it


class Ratings(NamedTuple):
    """Every known rating. The first R are the records', in their order."""

    users: np.ndarray
    items: np.ndarray
    values: np.ndarray
    train: np.ndarray  # the indices of those that may be trained on


@dataclass(frozen=True)
class ReadOptions:
    """The flags for reading a review file."""

    columns: str = ""  # "user=NAME,item=NAME,...", for columns that do not have a standard name
    encoding: str = "utf-8"
    min_reviews: int = 2  # a user or an item with fewer is dropped
    zero: str = ""  # one of ZERO_INTERPRETATIONS, if a rating of 0 is ambiguous


class Dataset:
    """Records with their IDs numbered. `index_directory` holds the published splits, if any."""

    def __init__(
        self, name: str, records: list[Record], index_directory: DatasetPath | None = None
    ) -> None:
        self.name, self.records, self.index_directory = name, records, index_directory
        self.user_ids, self.users = number([record.user for record in records])  # users is (R,)
        self.item_ids, self.items = number([record.item for record in records])  # items is (R,)
        self.ratings = np.array([record.rating for record in records], dtype=np.float64)  # (R,)
        self.split_directories = find_splits(index_directory) if index_directory else {}
        self.split_numbers: Sequence[int] = sorted(self.split_directories) or SPLITS

    def split(self, number: int) -> Parts:
        if not self.split_directories:
            return make_split(self.users, self.items, number, self.name)
        if number not in self.split_directories:
            choices = ", ".join(map(str, self.split_numbers))
            raise InputError(f"{self.name} has no split {number}: its index files give {choices}")
        return read_split(self.split_directories[number], len(self.records))

    def tokenize(self, encode: Callable[[str], list[int]], limit: int, pad: int) -> np.ndarray:
        """Return every sentence, truncated or padded to `limit` tokens; (R, T)."""
        tokens = np.full((len(self.records), limit), pad, dtype=np.int32)
        for row, record in enumerate(track_progress(self.records, "tokenising")):
            ids = encode(record.sentence)[:limit]
            tokens[row, : len(ids)] = ids
        return tokens

    def collect_ratings(self, train_rows: np.ndarray) -> Ratings:
        return Ratings(self.users, self.items, self.ratings, train_rows)

    def list_reviewed_items(self) -> dict[str, list[int]]:
        """Map each user ID to the indices of the items that it reviewed, in any part."""
        reviewed: dict[str, list[int]] = {user: [] for user in self.user_ids}
        for record, item in zip(self.records, self.items.tolist(), strict=True):
            reviewed[record.user].append(item)
        return reviewed

    def compute_statistics(self) -> dict[str, float]:
        """Table II. Its "%Explanation" appears to be words per explanation."""
        word_count = sum(len(record.sentence.split()) for record in self.records)
        return {
            "records": len(self.records),
            "users": len(self.user_ids),
            "items": len(self.item_ids),
            "features": len({record.feature for record in self.records}),
            "words_per_explanation": round(word_count / len(self.records), 2),
        }

    def hash_split(self, parts: Parts, index_dtype: str = "<i8") -> hashlib._Hash:
        """Hash the records and `parts`. `index_dtype` makes it independent of the platform."""
        digest = hashlib.sha256(json.dumps([self.user_ids, self.item_ids]).encode())
        digest.update(json.dumps([(r.feature, r.sentence) for r in self.records]).encode())
        indices = (rows.astype(index_dtype) for rows in parts.values())
        for array in (self.users, self.items, self.ratings, *indices):
            digest.update(array.tobytes() + b"|")
        return digest

    def to_pickles(self) -> dict[str, list[dict[str, Any]]]:
        """Map each file name of the layout to its rows."""
        rows = [
            {"user": user, "item": item, "rating": rating, "template": tuple(template)}
            | {"predicted": "", "mentions": mentions, "review": review}
            for user, item, rating, *template, mentions, review in self.records
        ]
        return {"reviews.pickle": rows}


def load(name: str, data_dir: str | Path = "data", options: ReadOptions | None = None) -> Dataset:
    """Load `demo`, one of the paper's sets by name, the paper's layout, or a review file."""
    if name == "demo":
        return Dataset("demo (made-up data)", demo())
    if name.lower() in TABLE_II:
        return load_published(name.lower(), Path(data_dir))
    return read_dataset(name, Path(name), options or ReadOptions())


def number(ids: list[str]) -> tuple[list[str], np.ndarray]:
    """Return the distinct `ids` in order of appearance, and each element's index among them."""
    index_by_id: dict[str, int] = {}
    indices = [index_by_id.setdefault(key, len(index_by_id)) for key in ids]
    return list(index_by_id), np.array(indices, dtype=np.int64)


def make_split(users: np.ndarray, items: np.ndarray, seed: int, name: str) -> Parts:
    """Split 8:1:1 at random, so that every user and item has a training record (section IV-B)."""
    rng = np.random.RandomState(seed)  # numpy never changes this generator's stream
    order = rng.permutation(len(users))
    is_required = np.zeros(len(order), dtype=bool)
    for ids in (users, items):
        is_required[np.unique(ids[order], return_index=True)[1]] = True  # each ID's first record
    eligible, part_size = order[~is_required], len(order) // 10
    if part_size == 0 or len(eligible) < 2 * part_size:
        raise InputError(
            f"{name} is too small or sparse to split 8:1:1: of {len(order)} records, "
            f"{is_required.sum()} must train its {len(set(users))} users and {len(set(items))} "
            f"items. It needs at least {MIN_RECORDS} records, and more for each user and item"
        )
    held_out = rng.permutation(eligible)[: 2 * part_size]
    validation, test = np.sort(held_out[:part_size]), np.sort(held_out[part_size:])
    return dict(zip(PARTS, (np.setdiff1d(order, held_out), validation, test), strict=True))


# ---- The layout on disk ----


def read_dataset(name: str, path: Path, options: ReadOptions) -> Dataset:
    if not path_exists(path):
        raise OSError(f"{path} does not exist, and is not one of demo, {', '.join(TABLE_II)}")
    file: Any = path / "reviews.pickle" if path.is_dir() else path
    if path.is_file() and path.suffix.lower() == ".zip":
        file = find_in_zip(path) or path
    if not file.name.lower().endswith((".pickle", ".pkl")):
        require_extras(f"{path} is not in the paper's layout, and reading a review file")
        return review_files.read_review_file(name, path, options)
    rows = read_pickle(file)
    if "template" not in rows[0]:
        require_extras(f"{file} has no 'template' key, and reading other records")
        return review_files.read_other_pickle(name, rows, file, options)
    records = convert_rows(rows, to_record, file)
    dataset = Dataset(name, records, file.parent if find_splits(file.parent) else None)
    if dataset.index_directory and file.name != "reviews.pickle":
        check_indices_cover(dataset, file)
    return review_dataset.attach_dropped_rows(dataset) if has_extras() else dataset


def find_splits(directory: Any) -> dict[int, DatasetPath]:
    """Map each split's number to its directory. Without a 1/, `directory` itself is split 1."""
    candidates = [(1, directory), *((split, directory / str(split)) for split in ALL_SPLITS)]
    return {
        split: path
        for split, path in candidates
        if any(path_exists(path / f"{part}.index") for part in PARTS)
    }


def check_indices_cover(dataset: Dataset, file: DatasetPath) -> None:
    """Index files beside a pickle of another name may belong to a different one."""
    advice = "If they belong to another pickle, move this one to its own directory"
    try:
        row_count = sum(map(len, dataset.split(dataset.split_numbers[0]).values()))
    except InputError as error:
        raise InputError(f"{file} has index files beside it, and {error}. {advice}") from error
    if row_count != len(dataset.records):
        counts = f"{len(dataset.records)} records, but the index files beside it list {row_count}"
        raise InputError(f"{file} has {counts}. {advice}")


def path_exists(path: DatasetPath) -> bool:
    """Unlike `Path.exists`, propagate a PermissionError."""
    try:
        return bool(path.stat()) if isinstance(path, Path) else path.exists()
    except FileNotFoundError, NotADirectoryError:
        return False


def check_size(byte_count: int, path: object) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES / 2**30:g} GiB")


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is truncated or is not a zip: {error}") from error
    check_size(sum(member.file_size for member in archive.infolist()), path)
    return archive


def find_in_zip(path: Path) -> zipfile.Path | None:
    archive = open_zip(path)
    names = [name for name in archive.namelist() if name.split("/")[-1] == "reviews.pickle"]
    if len(names) > 1:
        raise InputError(f"{path} holds {len(names)} files named reviews.pickle, not 1: unzip it")
    return zipfile.Path(archive, names[0]) if names else None


class RestrictedUnpickler(pickle.Unpickler):
    """Reads lists, dicts, tuples, strings and numbers. With no class to call, no code can run."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it references {module}.{name}; only plain data is read")


def check_unpickling_terminates(raw: bytes) -> None:
    """Unpickle `raw` in a child process first, with the same restriction.

    Hashing a deeply nested key overflows the C stack or never ends, and neither can be caught.
    """
    script = """import pickle, sys
class Restricted(pickle.Unpickler): find_class = None
try: Restricted(sys.stdin.buffer).load()
except Exception: pass"""
    command, timeout = [sys.executable, "-I", "-S", "-c", script], 5 + len(raw) / MEGABYTE
    try:
        subprocess.run(command, input=raw, timeout=timeout, capture_output=True, check=True)
    except subprocess.SubprocessError:
        raise pickle.UnpicklingError("its values are nested too deeply, or too large") from None


def read_pickle(file: DatasetPath) -> list[Any]:
    if isinstance(file, Path):
        check_size(file.stat().st_size, file)
    try:
        check_unpickling_terminates(raw := file.read_bytes())
        rows = RestrictedUnpickler(io.BytesIO(raw)).load()
    except Exception as error:  # a corrupt pickle or zip can raise nearly any type
        raise InputError(f"{file} is not a readable pickle: {error!r}") from error
    if not (isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)):
        raise InputError(f"{file} does not hold a list of records")
    return rows


def convert_rows[T](rows: list[Any], convert: Callable[[Any], T], file: DatasetPath) -> list[T]:
    """Apply `convert` to each row, and add `file` and the row's index to its errors."""
    converted = []
    for index, row in enumerate(track_progress(rows, "reading records")):
        try:
            converted.append(convert(row))
        except KeyError as error:
            raise InputError(f"{file}, record {index}: it has no key {error}") from error
        except InputError as error:
            raise InputError(f"{file}, record {index}: {error}") from error
    return converted


def to_record(row: dict[str, Any]) -> Record:
    """Validate an unpickled row, whose values may have any type."""
    user, item, rating = to_text(row["user"]), to_text(row["item"]), to_rating(row["rating"])
    if not isinstance(template := row["template"], (tuple, list)) or len(template) < 4:
        raise InputError("its template must begin with feature, opinion, sentence, sentiment")
    feature, opinion, sentence = map(to_text, template[:3])
    mentions, review = to_text(row.get("mentions", "")), to_text(row.get("review", ""))
    sentiment: Any = template[3] if isinstance(template[3], (int, float, str)) else 0  # unused
    return Record(user, item, rating, feature, opinion, sentence, sentiment, mentions, review)


def to_text(value: Any) -> str:
    if not isinstance(value, str):
        if not isinstance(value, (int, float)):
            raise InputError(f"expected text or a number, found {type(value).__name__}")
        if isinstance(value, int) and (bits := value.bit_length()) > MAX_INTEGER_BITS:
            raise InputError(f"an integer has {bits} bits; the limit is {MAX_INTEGER_BITS}")
        return str(value)
    if len(value) > MAX_CHARACTERS:
        raise InputError(f"a field has {len(value)} characters; the limit is {MAX_CHARACTERS}")
    return value


def to_rating(value: Any) -> float:
    """Parse a number with a decimal point or comma, or true or false."""
    text = to_text(value)
    if "," in text and re.fullmatch(r"[1-9]\d*,\d{3}", text):
        raise InputError(f"the comma in the rating {text!r} is ambiguous: write a point or none")
    try:
        rating = float(text.replace(",", "."))
    except ValueError:
        rating = {"true": 1.0, "false": 0.0}.get(text.lower(), math.nan)
    if not abs(rating) <= MAX_RATING:
        raise InputError(f"the rating {text[:40]!r} is not a number between -1e9 and 1e9")
    return rating


def read_split(directory: DatasetPath, record_count: int) -> Parts:
    parts, use_counts = {}, np.zeros(record_count, dtype=np.int64)
    for part in PARTS:
        file = directory / f"{part}.index"
        if not path_exists(file):
            raise OSError(f"{file} does not exist")
        try:
            rows = np.array(file.read_text(encoding="utf-8-sig").split(), dtype=np.int64)
        except Exception as error:  # each compression method of a zip has its own error type
            raise InputError(f"{file} is not a list of row indices: {error}") from error
        if len(rows) == 0:
            raise InputError(f"{file} is empty")
        if len(invalid := rows[(rows < 0) | (rows >= record_count)]):
            raise InputError(f"{file} lists row {invalid[0]}; the rows are 0 to {record_count - 1}")
        use_counts += np.bincount(rows, minlength=record_count)
        if use_counts.max() > 1:
            raise InputError(f"{file} lists row {use_counts.argmax()}, which the split already has")
        parts[part] = rows
    return parts


def check_directory_empty(directory: Path) -> None:
    """Raise before a set is read, and not after, if `write_dataset` could not use `directory`."""
    if directory.exists() and any(directory.iterdir()):
        raise OSError(f"{directory} is not empty: choose a new directory")


def write_dataset(dataset: Dataset, output_directory: Path) -> None:
    """Write the paper's layout atomically."""
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
        staging = Path(temporary_directory, "prepared")
        for split in dataset.split_numbers:
            (staging / str(split)).mkdir(parents=True)
            for part, rows in dataset.split(split).items():
                (staging / str(split) / f"{part}.index").write_text(" ".join(map(str, rows)))
        for name, table in dataset.to_pickles().items():
            with (staging / name).open("wb") as file:
                pickle.dump(table, file, protocol=4)
        if output_directory.exists():
            output_directory.rmdir()  # it is empty, but Windows cannot replace a directory
        staging.replace(output_directory)


# ---- The paper's three sets (Li, Zhang and Chen, CIKM 2020) ----

TABLE_II = {  # a keyword in the file's name, then records, users and items
    "tripadvisor": ("TripAdvisor", 320_023, 9_765, 6_280),
    "amazon": ("MoviesAndTV", 441_783, 7_506, 7_360),
    "yelp": ("Yelp", 1_293_247, 27_147, 20_266),
}
DRIVE, DRIVE_FOLDER = "https://drive.google.com", "1yB-EFuApAOJ0RzTI0VfZ0pignytguU0_"
USER_AGENT = (  # a browser's, as gdown 7 sends
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) "
    "Chrome/158.0.0.0 Safari/537.36"
)
PAGE_TIMEOUT, FILE_TIMEOUT = 20, 120  # socket timeouts in seconds: a listing, and a download
MEGABYTE = 2**20


def load_published(name: str, data_dir: Path) -> Dataset:
    """Read the first copy in `data_dir` that has Table II's counts, or else download one."""
    keyword, *expected = TABLE_II[name]
    target, errors = data_dir / f"{keyword}.zip", []
    for path in dict.fromkeys([*find_published(name, data_dir), target]):
        try:
            if not path_exists(path):
                download_published(keyword, path)
            log_info(f"reading {path}")
            dataset = read_dataset(name, path, ReadOptions())
        except (OSError, InputError, http.client.HTTPException) as error:
            errors.append(str(error))
            continue
        counts = [len(dataset.records), len(dataset.user_ids), len(dataset.item_ids)]
        if counts == expected:
            return dataset
        errors.append(f"{path} has {counts} records, users and items; Table II {expected}")
    raise OSError(
        f"could not get {name} ({'; '.join(errors)}). Fetch the {keyword} zip from "
        f"{DRIVE}/drive/folders/{DRIVE_FOLDER} and save it as {target}. "
        "--data demo needs no download"
    )


def find_published(name: str, data_dir: Path) -> list[Path]:
    """Return the pickles and zips at any depth in `data_dir` whose paths have the set's name."""
    search = functools.partial(data_dir.rglob, recurse_symlinks=True, case_sensitive=False)
    paths = [*sorted(search("reviews.pickle")), *sorted(search("*.zip"))]
    return [
        path
        for substring in (TABLE_II[name][0].lower(), name)  # "Amazon" may hold other sets too
        for path in paths
        if substring in str(path.relative_to(data_dir)).lower()
    ]


def find_drive_file(
    opener: urllib.request.OpenerDirector, keyword: str, folder_id: str, depth: int = 1
) -> str | None:
    """Return the ID of the zip with `keyword` in its name, up to `depth` below a Drive folder."""
    with opener.open(
        f"{DRIVE}/embeddedfolderview?id={folder_id}", timeout=PAGE_TIMEOUT
    ) as response:
        page = response.read().decode(errors="replace")
    for file_id, label in re.findall(r"/file/d/([\w-]+)/view[^>]*>(.*?)</a>", page, re.S):
        if re.search(rf"{keyword}.*\.zip", re.sub(r"<[^>]*>", "", label), re.I):
            return file_id
    for subfolder_id in re.findall(r"/drive/folders/([\w-]+)", page) if depth else []:
        if file_id := find_drive_file(opener, keyword, subfolder_id, depth - 1):
            return file_id
    return None


def open_drive_file(opener: urllib.request.OpenerDirector, url: str, max_forms: int = 2) -> Any:
    """Open `url`, submitting the confirmation forms that Drive shows for a large file."""
    response = opener.open(url, timeout=FILE_TIMEOUT)
    if response.headers.get_content_type() != "text/html":
        return response
    with response:
        page = response.read().decode(errors="replace")
    form = re.search(r'<form(?=[^>]*download-form)[^>]*action="(https?://[^"]+)"', page)
    if not (form and max_forms):
        caption = re.search(r'uc-error-subcaption">([^<]*)', page)
        cause = html.unescape(caption[1]) if caption else "its download quota may be exceeded"
        raise InputError(f"Drive sent a page instead of the file: {cause}")
    query = urllib.parse.urlencode(re.findall(r'name="([^"]+)" value="([^"]*)"', page))
    action = html.unescape(form[1])
    return open_drive_file(opener, action + ("&" if "?" in action else "?") + query, max_forms - 1)


def download_published(keyword: str, target: Path) -> None:
    """Drive has no documented keyless API, so this requests the pages that gdown does."""
    log_info(f"looking for {keyword} on {DRIVE}")
    cookies = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
    opener = urllib.request.build_opener(cookies)
    opener.addheaders = [("User-Agent", USER_AGENT)]
    if not (file_id := find_drive_file(opener, keyword, DRIVE_FOLDER)):
        raise InputError("the Drive folder lists no such zip")
    response = open_drive_file(opener, f"{DRIVE}/uc?id={file_id}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with response, tempfile.TemporaryDirectory(dir=target.parent) as temporary_directory:
        partial = Path(temporary_directory, "partial")
        megabytes = math.ceil(int(response.headers.get("Content-Length", 0)) / MEGABYTE)
        chunks = iter(lambda: response.read(MEGABYTE), b"")
        with partial.open("wb") as file:
            file.writelines(track_progress(chunks, f"downloading {target}, in MB", megabytes))
        if not zipfile.is_zipfile(partial):  # a zip ends in its central directory
            raise InputError("the download is truncated or is not a zip")
        partial.replace(target)


# ---- The demo ----


def demo() -> list[Record]:
    """Synthetic hotel reviews with a planted structure.

    Each hotel has one trait and a quality. Each guest has one kind of trip, and rates the hotels
    with that trip's trait higher. A sentence names the trait, the trip and the rating's opinion.
    """
    rng = random.Random(0)
    traits = ["pool", "breakfast", "view", "garden", "gym", "bar"]
    opinions = ["awful", "poor", "fine", "good", "wonderful"]
    guests = [("family", "pool"), ("business", "gym"), ("romantic", "view"), ("weekend", "bar")]
    hotels = [(traits[n % len(traits)], rng.uniform(-1.5, 1.5)) for n in range(36)]
    records = []
    for user in range(80):
        (trip, preferred_trait), user_bias = guests[user % len(guests)], rng.gauss(0, 0.3)
        for item in rng.sample(range(len(hotels)), 20):
            trait, quality = hotels[item]
            match = 1.5 * (trait == preferred_trait)
            rating = round(3 + quality + user_bias + match + rng.gauss(0, 0.3))
            rating = min(max(rating, 1), 5)
            opinion = opinions[rating - 1]
            template = trait, opinion, f"the {trait} was {opinion} on our {trip} trip", 0
            records.append(Record(f"guest{user}", f"hotel{item}", rating, *template))
    return records


# ---- Console output, for every command ----

PROGRESS_INTERVAL = 5  # seconds
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141  # a shell's exit statuses for SIGINT and SIGPIPE
last_message_time = 0.0  # global, so that consecutive short stages report as one long stage does


class InputError(ValueError):
    """Invalid files or flags. Any other ValueError is a bug, and keeps its traceback."""


def has_extras() -> bool:
    return find_spec("uxrec_extras") is not None


def require_extras(operation: str) -> None:
    if not has_extras():
        raise InputError(f"{operation} needs the package uxrec_extras/, which is not installed")


def escape_controls(text: str) -> str:
    """Escape line breaks, terminal escapes, and other control and format characters."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escape_unprintable(text: str) -> str:
    """Apply `escape_controls`, and also escape the characters that stdout cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return escape_controls(text).encode(encoding, "backslashreplace").decode(encoding)


def log_info(*lines: str) -> None:
    """Print to stderr. Under torchrun, only rank 0 prints."""
    global last_message_time
    last_message_time = time.monotonic()
    if os.environ.get("RANK", "0") == "0":
        print(*map(escape_unprintable, lines), sep="\n", file=sys.stderr, flush=True)


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def track_progress[T](
    iterable: Iterable[T], description: str, total: int | None = None, batch_size: int = 1
) -> Iterator[T]:
    """Yield from `iterable`, logging the count and the remaining time every PROGRESS_INTERVAL.

    If elements are produced `batch_size` at a time, the estimate is made only at a batch's end.
    """
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    start_time = time.monotonic()
    for count, element in enumerate(iterable, 1):
        yield element
        if count % batch_size or (now := time.monotonic()) - start_time < PROGRESS_INTERVAL / 5:
            continue
        if now - last_message_time >= PROGRESS_INTERVAL:
            if total:
                remaining = format_duration((now - start_time) / count * max(total - count, 0))
                log_info(f"{description}: {count} of {total}, {remaining} left")
            else:
                log_info(f"{description}: {count} so far")


@contextmanager
def handle_cli_errors(
    memory_advice: str = "this needs a larger machine",
    interrupt_message: str = "stopped",
    is_out_of_memory: Callable[[Exception], bool] = lambda error: isinstance(error, MemoryError),
) -> Iterator[None]:
    """Exit with one line and no traceback on bad input, Ctrl-C, a broken pipe or out of memory."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # Python flushes stdout again at exit, so redirect it
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_BROKEN_PIPE)
    except (OSError, InputError) as error:
        sys.exit(f"error: {escape_unprintable(str(error))}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(f"error: out of memory: {memory_advice}")
    except KeyboardInterrupt:
        log_info(interrupt_message)
        sys.exit(EXIT_INTERRUPTED)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print a data set's statistics, or prepare it.")
    parser.add_argument("data", help=f"demo, {', '.join(TABLE_II)}, or a file or directory")
    parser.add_argument("--data-dir", default="data", help="the directory of the paper's sets")
    parser.add_argument("--columns", default="", help="user=NAME,item=...,rating=...,text=...")
    parser.add_argument("--encoding", default="utf-8", help="a review file's encoding")
    parser.add_argument("--min-reviews", type=int, default=2, help="per user and per item")
    parser.add_argument("--zero", default="", choices=ZERO_INTERPRETATIONS, help="what 0 means")
    parser.add_argument("--out", type=Path, help="a new directory for the set and its splits")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args()
    with handle_cli_errors():
        if args.out:
            check_directory_empty(args.out)
        options = ReadOptions(args.columns, args.encoding, args.min_reviews, args.zero)
        dataset = load(args.data, args.data_dir, options)
        if args.out:
            write_dataset(dataset, args.out)
        statistics = {"data": dataset.name, **dataset.compute_statistics()}
        lines = (escape_unprintable(f"{key:22} {value}") for key, value in statistics.items())
        print(json.dumps(statistics, indent=1) if args.json else "\n".join(lines))


if __name__ == "__main__":
    sys.modules["data"] = sys.modules[__name__]  # so that `import data` gives these same classes
    main()
