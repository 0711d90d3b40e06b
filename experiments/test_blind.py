"""The blind reading of reasons."""

import json

import pytest

import blind
import train
from test_uxrec import tiny_gpt2  # noqa: F401 (a fixture)
from uxrec_extras.tests.helpers import make_run


def test_sheet_hides_system_names_and_tally_recovers_them(tiny_gpt2, tmp_path):
    make_run(tiny_gpt2, tmp_path / "run", max_steps=2).fit_and_score()
    blind.write_sheet(tmp_path / "run", tmp_path, None, 8)
    key, sheet = (tmp_path / "key.json").read_text(), (tmp_path / "sheet.txt").read_text()
    key = json.loads(key)
    assert len({pair["model"][-1] for pair in key}) > 1 and "random" not in sheet
    with pytest.raises(OSError, match="labels.txt"):
        blind.count_labels(tmp_path)
    labels = {name: "0 1 2" for pair in key for name in pair.values()}
    labels |= {pair["model"]: "1 1 1" for pair in key}
    assert all(f"  {name}: " in sheet for name in labels)
    train.write_lines(tmp_path / "labels.txt", map(" ".join, labels.items()))
    counts, differing_count = (
        blind.count_labels(tmp_path),
        sum(pair["random"] != pair["model"] for pair in key),
    )
    assert counts["model"]["fit and particular"] == 8 and differing_count > 0
    assert list(counts["random"].values()) == [
        8,
        8 - differing_count,
        8 - differing_count,
        differing_count,
        0,
    ]


def test_versus_shows_only_pairs_on_which_the_two_systems_differ(tiny_gpt2, tmp_path):
    make_run(tiny_gpt2, tmp_path / "run", max_steps=2).fit_and_score()
    blind.main([str(tmp_path / "run"), "--out", str(tmp_path), "--pairs=4", "--versus=random"])
    key = json.loads((tmp_path / "key.json").read_text())
    assert [list(pair) for pair in key] == [["model", "random"]] * 4
    assert all(pair["model"] != pair["random"] for pair in key)
