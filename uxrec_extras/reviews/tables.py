"""Read the rows of a CSV, TSV, JSON or JSON Lines file, optionally compressed, by column role.

Training and `uxrec.py --pairs` both use `Table`, so they resolve column names identically.
"""

import csv
import json
import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from data import InputError, track_progress
from uxrec_extras.reviews.cells import MISSING_VALUES
from uxrec_extras.reviews.lines import MAX_LINE_LENGTH, is_json_file, read_lines

MAX_HEADER_LINES = 50  # lines that are searched for the header
MIN_SENTENCE_WORDS = 4  # distinguishes a review's text from the last element of a list
COLUMN_NAMES = {  # normalized, in order of precedence
    # In a file about books the author is not the reviewer, so those names come last.
    "user": "userid reviewerid customerid user username reviewer customer authorid author",
    "item": "itemid parentasin asin businessid productid hotelid movieid bookid "
    "item product business hotel movie book",
    # Beside a review's own rating, a plain "rating" is the item's average.
    "rating": "reviewrating userrating reviewstars reviewscore rating overall stars starrating "
    "score",
    "text": "reviewtext text reviewbody review explanation sentence comment body content template",
    "feature": "feature",
    "opinion": "opinion adj",
    "sentence": "sentence explanation",
    "template": "template",
    "split": "split",
}
OPTIONAL_ROLES = ("feature", "opinion", "sentence", "template", "split")
PAIR_ROLES = ("user", "item")
UNCLOSED_QUOTE = re.compile(r'(^|\t) *"(?!([^"\t]|"")*"(\t|\r?$))')  # at the start of a cell
type LocatedObject = tuple[str, dict[str, Any]]  # a location for messages, and a record


class Row(NamedTuple):
    location: str  # the file and the line, for messages
    cells: Sequence[Any]  # one for each role


def normalize_name(name: str) -> str:
    """Lowercase `name`, and remove RecBole's type suffix, whitespace and punctuation."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.lower())


class Table:
    """An iterable of rows, with a cell for each of `roles`.

    `columns` is "ROLE=NAME,...", and overrides COLUMN_NAMES. `columns_flag` is its name in error
    messages. A role in `optional_roles` is required only if `columns` names it.
    """

    def __init__(
        self,
        path: Path,
        roles: Sequence[str],
        columns: str,
        encoding: str,
        optional_roles: Sequence[str] = OPTIONAL_ROLES,
        columns_flag: str = "--columns",
    ) -> None:
        self.path, self.roles, self.encoding = path, tuple(roles), encoding
        self.columns_flag = columns_flag
        # --pairs accepts the value of --columns that training used, with its other roles.
        valid_roles = list(COLUMN_NAMES if self.roles == PAIR_ROLES else roles)
        overrides = {}
        for entry in filter(None, columns.split(",")):
            role, _, name = map(normalize_name, entry.partition("="))
            if role not in valid_roles or not name:
                raise InputError(
                    f"{columns_flag} takes ROLE=NAME for {', '.join(valid_roles)}, not {entry!r}"
                )
            overrides[role] = [name]
        self.names = {role: COLUMN_NAMES[role].split() for role in roles} | overrides
        self.required_roles = [
            role for role in roles if role in overrides or role not in optional_roles
        ]
        # These are set when the header is read. Each role's selected column is its first.
        self.header: Sequence[str] = ()
        self.matched_columns: dict[str, list[str]] = {}

    def __iter__(self) -> Iterator[Row]:
        iterate_rows = self.iterate_json_rows if is_json_file(self.path) else self.iterate_csv_rows
        with closing(self.read_lines()) as lines:
            yield from iterate_rows(lines)

    def read_lines(self) -> Generator[str]:
        return read_lines(self.path, self.encoding)

    # ---- Columns ----

    def match_columns(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Map each role in `header` to its candidate column indices, in order of precedence."""
        names = [normalize_name(name) for name in header]
        indices_by_role = {
            role: [names.index(name) for name in self.names[role] if name in names]
            for role in self.roles
        }
        return {role: columns for role, columns in indices_by_role.items() if columns}

    def select_columns(self, header: Sequence[str]) -> list[int]:
        """Return each role's column index, or -1 for an optional role that is absent."""
        self.header, indices_by_role = header, self.match_columns(header)
        if not indices_by_role and any(map(is_number, header)):
            raise InputError(
                f"{self.path} has no header: add a first line that names its columns, such as "
                f"{','.join(self.required_roles)}"
            )
        if missing := [role for role in self.required_roles if role not in indices_by_role]:
            raise InputError(
                f"{self.path}: found no column for {', '.join(missing)} among "
                f"{self.format_header()}. The file needs a header, and other names "
                f"need {self.columns_flag} {','.join(role + '=NAME' for role in missing)}"
            )
        self.matched_columns |= {
            role: [header[index] for index in columns] for role, columns in indices_by_role.items()
        }
        for name, *_ in self.matched_columns.values():
            if header.count(name) > 1:
                raise InputError(f"{self.path} has several columns named {name!r}: rename some")
        return [indices_by_role[role][0] if role in indices_by_role else -1 for role in self.roles]

    def format_header(self) -> str:
        return str([name[:40] for name in self.header[:40]])

    # ---- CSV and TSV ----

    def iterate_csv_rows(self, lines: Iterator[str], allow_unquoted: bool = True) -> Iterator[Row]:
        head = list(islice(lines, MAX_HEADER_LINES))
        header, header_line_count, delimiter = self.find_header(head)
        column_indices = self.select_columns(header)
        body = chain(head[header_line_count:], lines)
        row_lines: list[str] = []

        def record_lines() -> Iterator[str]:
            for line in body:
                row_lines.append(line)
                yield line.strip() if delimiter == " " else line

        is_unquoted = allow_unquoted and self.is_unquoted_tsv(header, header_line_count, delimiter)
        quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
        reader = csv.reader(
            record_lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
        )
        index_by_role = dict(zip(self.roles, column_indices, strict=True))
        quote_detector = UnclosedQuoteDetector(index_by_role, len(header), delimiter)
        line_number = header_line_count + 1
        try:
            while (cells := read_csv_row(reader)) is not None:
                if any(map(str.strip, cells[len(header) :])):
                    raise csv.Error(f"{len(cells)} fields under a header of {len(header)}")
                if any(map(str.strip, cells)):
                    role_cells = [cells[i] if 0 <= i < len(cells) else "" for i in column_indices]
                    row = Row(f"{self.path}, line {line_number}", role_cells)
                    quote_detector.add_row(row, row_lines)
                    yield row
                line_number += len(row_lines)
                row_lines.clear()
        except csv.Error as error:
            cause = f"{error}. Check the quotes around its text"
            if any('\\"' in line for line in row_lines):
                cause = 'a quote is written \\", but CSV needs it doubled: ""'
            raise InputError(f"{self.path}, line {line_number}: {cause}") from error
        quote_detector.check_rows()

    def find_header(self, head: list[str]) -> tuple[list[str], int, str]:
        """Return the header, its line number and the delimiter that match the most roles."""
        delimiters = ",;\t| " if self.roles == PAIR_ROLES else ",;\t|"
        candidates = [
            (split_line(line, delimiter), line_number, delimiter)
            for line_number, line in enumerate(head, 1)
            for delimiter in delimiters
            if line.strip()
        ]
        if not candidates:
            raise InputError(f"{self.path} is empty, or its first {MAX_HEADER_LINES} lines are")
        scores = [
            (len(self.match_columns(row)), -number, len(row)) for row, number, _ in candidates
        ]
        best = candidates[scores.index(max(scores))]
        if self.roles == PAIR_ROLES and len(self.match_columns(best[0])) < 2:
            # Two IDs per line need no header. A first line with one known name is a header.
            for cells, _, delimiter in candidates[: len(delimiters)]:
                if len(cells) == 2 and not self.match_columns(cells):
                    return [self.names[role][0] for role in PAIR_ROLES], 0, delimiter
        return best

    def is_unquoted_tsv(self, header: list[str], header_line_count: int, delimiter: str) -> bool:
        """Return whether the file is a TSV with one line per row and literal quotes."""
        if delimiter != "\t" or "text" not in self.roles:
            return False
        if not any(map(UNCLOSED_QUOTE.search, islice(self.read_lines(), header_line_count, None))):
            return False
        body = (line for line in islice(self.read_lines(), header_line_count, None) if line.strip())
        if any(line.count(delimiter) != len(header) - 1 for line in body):
            return False
        try:  # prefer CSV's quoting rules if the file parses under them
            deque(self.iterate_csv_rows(self.read_lines(), allow_unquoted=False), maxlen=0)
        except InputError:
            return True
        return False

    # ---- JSON ----

    def iterate_json_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        """Read the file twice, as a key may first occur in any object. A pipe is buffered."""
        objects = self.iterate_json_objects(lines)
        if self.path.is_file():
            return self.iterate_object_rows(objects, self.iterate_json_objects(self.read_lines()))
        return self.iterate_object_rows(*tee(objects))

    def iterate_object_rows(
        self, first_pass: Iterable[LocatedObject], second_pass: Iterable[LocatedObject]
    ) -> Iterator[Row]:
        """Select the columns from the keys in `first_pass`, and yield `second_pass`'s rows."""
        objects = track_progress(first_pass, "reading keys")
        keys = dict.fromkeys(key for _, fields in objects for key in fields)
        if not (header := [key for key in keys if isinstance(key, str)]):
            raise InputError(f"{self.path} is empty")
        column_indices = self.select_columns(header)
        for location, fields in second_pass:
            yield Row(location, [fields.get(header[i]) if i >= 0 else "" for i in column_indices])

    def iterate_json_objects(self, lines: Iterator[str]) -> Iterator[LocatedObject]:
        """Yield the location and value of each object of a JSON list or a JSON Lines file."""
        decode = json.JSONDecoder(parse_int=str, parse_float=str).decode  # IDs keep their spelling
        values: Iterable[tuple[str, Any]]
        nonblank_lines = (
            (f"{self.path}, line {index}", line)
            for index, line in enumerate(lines, 1)
            if line.strip()
        )
        location, first = next(nonblank_lines, (str(self.path), "[]"))
        try:
            if first.lstrip().startswith("["):
                location = str(self.path)
                elements = enumerate(decode(first + "".join(lines)), 1)
                values = ((f"{self.path}, record {index}", value) for index, value in elements)
            else:
                values = chain([(location, first)], nonblank_lines)
            for location, value in values:
                value = decode(value) if isinstance(value, str) else value
                if not isinstance(value, dict):
                    raise InputError(
                        f"{location}: expected an object, found {type(value).__name__}"
                    )
                yield location, value
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(
                f"{location}: not a JSON list, nor one object per line: {error}"
            ) from error


class UnclosedQuoteDetector:
    """Detects an unclosed quote that makes one cell of the rows up to the next quote.

    Such a file is valid CSV. Unlike in a review that contains a list, every line of the cell
    parses as a row, and those rows have IDs that occur in the file's other rows.
    """

    def __init__(self, index_by_role: dict[str, int], column_count: int, delimiter: str) -> None:
        self.index_by_role = {role: index for role, index in index_by_role.items() if index >= 0}
        self.column_count, self.delimiter = column_count, delimiter
        self.known_ids: dict[str, set[str]] = {role: set() for role in PAIR_ROLES}
        self.embedded_rows: list[tuple[str, dict[str, str]]] = []

    def add_row(self, row: Row, lines: list[str]) -> None:
        for role, cell in zip(PAIR_ROLES, row.cells, strict=False):
            self.known_ids[role].add(cell)
        if len(lines) > 1:
            nonblank_lines = (line for line in lines if line.strip(f" \r\n{self.delimiter}"))
            parsed_lines = [self.parse_row(line) for line in nonblank_lines]
            if all(parsed_lines):
                self.embedded_rows += [(row.location, cells) for cells in parsed_lines[1:]]

    def parse_row(self, line: str) -> dict[str, str]:
        """Return the cells of `line` by role, or {} if it does not parse as a row."""
        cells = line.strip("\r\n").replace('"', "").split(self.delimiter)
        if len(cells) < self.column_count:
            return {}
        # Commas in a text shift the columns that follow it, so those are counted from the end.
        text_index = self.index_by_role.get("text", self.column_count)
        row = {
            role: cells[index if index <= text_index else index - self.column_count]
            for role, index in self.index_by_role.items()
        }
        rating, text_is_number = row.get("rating", "").strip(), is_number(row.get("text", ""))
        return row if (is_number(rating) or rating in MISSING_VALUES) and not text_is_number else {}

    def check_rows(self) -> None:
        for location, row in self.embedded_rows:
            known_ids = [row[role] for role in PAIR_ROLES if row[role] in self.known_ids[role]]
            # A list of numbers may match numeric IDs by chance, so also require a sentence.
            has_sentence = "text" not in row or len(row["text"].split()) >= MIN_SENTENCE_WORDS
            if not all(map(is_number, known_ids)) or (len(known_ids) == 2 and has_sentence):
                raise InputError(
                    f"{location}: a quoted cell contains whole rows, so its closing quote is "
                    "missing. Check the quotes; if they are correct, save the file as JSON"
                )


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells in the first 10,000 characters of `line`."""
    reader = csv.reader([line[:10_000].strip(" \r\n")], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+([.,]\d+)?|true|false", cell.strip(), re.I))


def read_csv_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Return the next row, or None. csv's field size limit is global, so it is restored."""
    previous_limit = csv.field_size_limit(MAX_LINE_LENGTH)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous_limit)
