"""Fixtures for the tests of everything that is not the paper."""

import pytest

from test_uxrec import layout_directory, tiny_gpt2  # noqa: F401 (two are fixtures)
from uxrec_extras.tests.helpers import make_run


@pytest.fixture(scope="session")
def default_run(tiny_gpt2, tmp_path_factory):
    """The output directory of a finished default run on the demo."""
    out = tmp_path_factory.mktemp("trained")
    make_run(tiny_gpt2, out, epochs=5, lr=1e-2, id_lr_factor=0.1, precision="fp32").fit_and_score()
    return out
