"""Decompress and decode a text file into lines, under the limits of docs/data.md."""

import gzip
import io
import re
import zipfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TextIO

import data
from data import InputError, check_size

MAX_LINE_LENGTH = 2**24  # characters
MAX_JSON_LIST_LINE_LENGTH = 2**28  # json.dump and pandas write a whole list on one line
MAX_BLANK_LINES = 2**20  # the rows of an Excel sheet, which an export may include when empty
BLANK_LINES_PER_LINE = 10  # are allowed in addition, for each line that is not blank
BLANK_CHARACTERS = ' \t\r\n,;|"'  # an empty row of a CSV file consists of these
TABLE_SUFFIX = re.compile(r"\.(csv|tsv|json|jsonl|ndjson|inter)$", re.I)
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # what "surrogateescape" decodes an invalid byte to


def is_json_file(path: Path) -> bool:
    name = find_zip_member(path) if path.suffix.lower() == ".zip" else path.name
    return bool(re.search(r"\.(json|jsonl|ndjson)(\.gz)?$", name, re.I))


def find_zip_member(path: Path) -> str:
    """Return the name of the only table in the zip `path`."""
    with data.open_zip(path) as archive:
        names = [name for name in archive.namelist() if TABLE_SUFFIX.search(name)]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise InputError(f"{path} contains {len(names)} tables, not 1: unzip it")
    return names[0]


def open_binary(path: Path) -> Any:
    if path.suffix.lower() == ".zip":
        try:
            return zipfile.ZipFile(path).open(find_zip_member(path))
        except RuntimeError as error:  # encrypted, or an unknown compression method
            raise InputError(f"{path} cannot be read, so unzip it: {error}") from error
    if path.suffix.lower() == ".gz":
        return gzip.open(path)  # `read_limited_lines` checks its size
    check_size(path.stat().st_size, path)
    return path.open("rb")


def check_gzip_size(path: Path) -> None:
    with gzip.open(path) as file:
        check_size(file.seek(data.MAX_BYTES + 1), path)  # decompresses, in constant memory


def read_lines(path: Path, encoding: str) -> Generator[str]:
    """Yield the lines of `path`, with their line endings."""
    codec = re.sub(r"(?i)^utf.?8$", "utf-8-sig", encoding)  # with or without a BOM
    try:
        with io.TextIOWrapper(open_binary(path), codec, "surrogateescape", newline="") as file:
            for line_number, line in enumerate(read_limited_lines(file, path), 1):
                if not line.isascii() and UNDECODED_BYTE.search(line):
                    raise make_decode_error(f"{path}, line {line_number}", encoding)
                yield line
    except UnicodeError as error:
        raise make_decode_error(str(path), encoding) from error
    except LookupError as error:
        raise InputError(f"--encoding: {error}") from error
    except InputError, MemoryError, FileNotFoundError, PermissionError, IsADirectoryError:
        raise
    except Exception as error:  # each compression method has its own error type
        raise InputError(f"{path} is truncated or corrupt: {error}") from error


def read_limited_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the lines of `file`. Raise at one that is too long, or after too many blank ones."""
    max_length, blank_count, nonblank_count = MAX_LINE_LENGTH, 0, 0
    # A gzip's size takes seconds to check, so an error near its start is reported first.
    unchecked_length = min(MAX_LINE_LENGTH, data.MAX_BYTES)
    needs_size_check = path.suffix.lower() == ".gz"
    while line := file.readline(max_length + 1):
        if nonblank_count == 0 and line.lstrip().startswith("[") and is_json_file(path):
            max_length = MAX_JSON_LIST_LINE_LENGTH
            if not line.endswith(("\n", "\r")):
                line += file.readline(max_length + 1 - len(line))
        if len(line) > max_length:
            raise InputError(
                f"{path}, line {blank_count + nonblank_count + 1}: the line is longer than the "
                f"limit of {max_length} characters. Save the file with one row per line"
            )
        if line.lstrip(BLANK_CHARACTERS):
            nonblank_count += 1
        else:
            blank_count += 1
        if blank_count > (limit := MAX_BLANK_LINES + BLANK_LINES_PER_LINE * nonblank_count):
            raise InputError(f"{path} has more than the limit of {limit} blank lines: remove them")
        if needs_size_check and (unchecked_length := unchecked_length - len(line)) < 0:
            check_gzip_size(path)
            needs_size_check = False
        yield line


def make_decode_error(location: str, encoding: str) -> InputError:
    return InputError(
        f"{location} is not {encoding} text. If only that line is corrupt, fix it. Otherwise save "
        "the file in UTF-8, or name its encoding: Excel's CSV in Western Europe and the Americas "
        "is --encoding cp1252, and its Unicode text --encoding utf-16"
    )
