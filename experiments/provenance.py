"""Which code a run used, so that only an edit to that code makes the run stale.

`sys.monitoring` reports each function's first call. The fingerprint has a digest of each such
function's syntax tree, and of the classes and constants that those refer to.
"""

import ast
import functools
import hashlib
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType

import gpt2
import train

ROOT = Path(__file__).resolve().parents[1]
PATTERNS = (*train.SOURCE_PATTERNS, "experiments/baselines.py")
FINGERPRINT_FILE = "used_code.json"
TOOL_ID = 3  # for sys.monitoring; 0, 1, 2 and 5 are reserved


@functools.cache  # the files as they were when first needed, which is the code that is running
def index_definitions() -> dict[str, list[ast.AST]]:
    """Map "FILE:QUALNAME" to the nodes of each function, method, class and module constant."""
    definitions: dict[str, list[ast.AST]] = defaultdict(list)
    for path in [path for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))]:
        if path.parent.name == "tests":
            continue
        file, module = path.relative_to(ROOT).as_posix(), ast.parse(path.read_bytes())
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                del node.body[0]
        for node in module.body:
            if isinstance(node, ast.ClassDef):
                for method in [child for child in node.body if isinstance(child, ast.FunctionDef)]:
                    definitions[f"{file}:{node.name}.{method.name}"].append(method)
                    node.body.remove(method)
            for name in list_bound_names(node):
                definitions[f"{file}:{name}"].append(node)
    return dict(definitions)


def list_bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def compute_fingerprint(called: set[str]) -> dict[str, str]:
    """Return digests by definition, for the functions `called` and all that they depend on."""
    definitions = index_definitions()
    values = defaultdict(list)  # the classes and constants of each name
    for key, nodes in definitions.items():
        if not isinstance(nodes[0], ast.FunctionDef):
            values[key.partition(":")[2]].append(key)
    fingerprint: dict[str, str] = {}
    pending = [*called, *(key.rpartition(".")[0] for key in called)]  # and each method's class
    while pending:
        if (key := pending.pop()) in definitions and key not in fingerprint:
            source = "".join(map(ast.dump, definitions[key]))
            fingerprint[key] = hashlib.sha256(source.encode()).hexdigest()[:16]
            for node in (node for root in definitions[key] for node in ast.walk(root)):
                pending += values.get(getattr(node, "id", None) or getattr(node, "attr", ""), [])
    # A method that is added to a used class may override one that was called.
    called_names = {key.rpartition(".")[2] for key in called}
    for key in definitions:
        class_key, _, name = key.rpartition(".")
        if class_key in fingerprint and name in called_names:
            fingerprint.setdefault(key, "defined")
    return fingerprint


@contextmanager
def record_used_code(directory: Path, is_replacing: bool = False) -> Iterator[None]:
    """Add the code that the block runs to the fingerprint in `directory`, even if it raises.

    With `is_replacing`, the old fingerprint stays unless the block succeeds, as the old run does.
    """
    monitoring, path = sys.monitoring, directory / FINGERPRINT_FILE
    called = set(gpt2.read_json(path)["called"]) if path.exists() and not is_replacing else set()
    definitions = index_definitions()

    def record_call(code: CodeType, _: int) -> object:
        if (file := Path(code.co_filename).resolve()).is_relative_to(ROOT):
            name = code.co_qualname.partition(".<")[0]  # a nested function is part of its outer one
            if (key := f"{file.relative_to(ROOT).as_posix()}:{name}") in definitions:
                called.add(key)
        return monitoring.DISABLE

    monitoring.use_tool_id(TOOL_ID, "uxrec")
    monitoring.register_callback(TOOL_ID, monitoring.events.PY_START, record_call)
    monitoring.set_events(TOOL_ID, monitoring.events.PY_START)
    monitoring.restart_events()
    try:
        yield
        is_replacing = False
    finally:
        monitoring.free_tool_id(TOOL_ID)
        if train.find_run_file(directory) and not is_replacing:
            saved = {"called": sorted(called), "fingerprint": compute_fingerprint(called)}
            train.write_lines(path, [json.dumps(saved)])


def find_changed_code(directory: Path) -> str | None:
    """Name a definition that the run in `directory` used and that has changed; "" if none has.

    Return None if the run has no fingerprint, as after `kill -9`.
    """
    if not (path := directory / FINGERPRINT_FILE).exists():
        return None
    saved = gpt2.read_json(path)
    before, after = saved["fingerprint"], compute_fingerprint(set(saved["called"]))
    return min((key for key in before | after if before.get(key) != after.get(key)), default="")
