"""Parse the templates, (feature, opinion, sentence, sentiment), that a cell may contain."""

import ast
import re
import warnings
from typing import Any, NamedTuple

import data

TEMPLATE_SOURCE = re.compile(r"""\s*[(\[]{1,2}u?["']""")  # how the repr of one, or a list, starts


class Template(NamedTuple):
    feature: str
    opinion: str
    sentence: str
    sentiment: int = 0


def parse_templates(value: Any) -> list[Template]:
    """Return the templates in `value`: one, a list of them, or the repr of either; else []."""
    if isinstance(value, str) and TEMPLATE_SOURCE.match(value):
        try:
            with warnings.catch_warnings(action="ignore"):  # such as an invalid escape sequence
                value = ast.literal_eval(value[: data.MAX_CHARACTERS].strip())
        except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
            return []
    if is_template(value):
        value = [value]
    if not (isinstance(value, list | tuple) and all(map(is_template, value))):
        return []
    return [
        Template(data.to_text(feature), data.to_text(opinion), data.to_text(text), int(float(sign)))
        for feature, opinion, text, sign, *_ in value
    ]


def is_template(value: Any) -> bool:
    """Require the sentiment, which distinguishes a template from a list of words."""
    if not isinstance(value, list | tuple) or len(value) < 4:
        return False
    if not all(isinstance(field, str) for field in value[:3]):
        return False
    if isinstance(sentiment := value[3], str):  # JSON's numbers are parsed as strings
        return bool(re.fullmatch(r"-?\d(\.\d+)?", sentiment))
    return isinstance(sentiment, int | float) and abs(sentiment) < 10
