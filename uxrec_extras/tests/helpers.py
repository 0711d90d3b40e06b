"""Helpers for the tests of uxrec_extras/ and experiments/."""

import train
from uxrec_extras.runs.extended import ExtendedRun


def make_run(tiny_gpt2, out, **flags):
    """Return the run that `python train.py` makes; by default, the default recipe on the demo."""
    return ExtendedRun(train.Settings(**dict(model=tiny_gpt2, out=str(out), device="cpu") | flags))
