"""docs/tour.md does what it says. The tiny tokenizer makes its softmax, and so this test, fast."""

import re

import torch

import gpt2
import metrics
from test_uxrec import ROOT


def test_the_tour_learns_both_tasks_and_preserves_torchs_global_state(tiny_gpt2, monkeypatch):
    tokenizer = gpt2.load_tokenizer(tiny_gpt2)
    monkeypatch.setattr(gpt2, "load_tokenizer", lambda name: tokenizer)
    page, names = (ROOT / "docs" / "tour.md").read_text("utf-8"), {}
    rng_state = torch.get_rng_state()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert torch.is_grad_enabled() and torch.get_rng_state().equal(rng_state)
    model, test = names["model"], names["test"]
    dot_products = (model.users(test.users) * model.items(test.items)).sum(1)
    assert metrics.rmse(test.ratings, dot_products) < 0.7 * test.ratings.std()
    assert (model.weighting.lambdas - 1).abs().min() > 0.2
    for reference, output in zip(names["references"], names["outputs"], strict=True):
        assert (output[1], output[6]) == (reference[1], reference[6])  # the trait and the trip
