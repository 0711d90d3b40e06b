"""The lock on a run's output directory, and the replacement of one run by another.

Under --overwrite the new run is written to a subdirectory, and replaces the old run only once it
has finished.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import train

REPLACEMENT = "replacement.partial"
RESUME_KEY_FILE = "identity.json"  # in REPLACEMENT, so that --resume can tell the two runs apart
LOCK_FILE = ".lock"


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """The lock is on a file, because NFS does not share a directory's lock between machines."""
    if sys.platform == "win32":  # it has no flock
        yield
        return
    import fcntl

    with (path := directory / LOCK_FILE).open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise BlockingIOError  # the last owner unlinked it, and another run recreated it
        except BlockingIOError, FileNotFoundError:
            raise OSError(f"another run is using {directory}: change --out") from None
        except OSError:
            pass  # some network file systems do not support locks
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def create_replacement(directory: Path, resume_key: train.Json) -> None:
    replacement = directory / REPLACEMENT
    shutil.rmtree(replacement, ignore_errors=True)
    replacement.mkdir()
    train.write_lines(replacement / RESUME_KEY_FILE, [json.dumps(resume_key)])


def commit_replacement(directory: Path) -> None:
    """Move a finished replacement into `directory`. It can be repeated after termination."""
    replacement = directory / REPLACEMENT
    if (replacement / "metrics.json").exists():
        for name in ("metrics.json", "resume.pt"):
            (directory / name).unlink(missing_ok=True)
        for name in reversed(train.RUN_FILES):
            if name != "resume.pt" and (replacement / name).exists():
                train.replace_file(replacement / name, directory / name)
        shutil.rmtree(replacement)
