"""The edits in docs/method.md train, save, load and score; a faulty edit names its cause."""

import json
import re

import numpy as np
import pytest
import torch
from pytest import approx, raises

import data
import metrics
import train
import uxrec
from test_uxrec import ROOT, parametrize
from uxrec_extras.reasons import likelihood
from uxrec_extras.runs import rescore
from uxrec_extras.tests.helpers import make_run

RECIPES = {"paper": dict(lr=1e-2, epochs=3), "default": dict(epochs=3, batch_size=128)}


def read_documented_edit(heading):
    """Return the (old, new) texts of the diff under `heading`."""
    page = (ROOT / "docs" / "method.md").read_text("utf-8")
    diff = re.search(rf"### {heading}.*?```diff\n(.*?)```", page, re.S)[1]
    return [
        ["".join(re.findall(f"^[ {sign}](.*\n)", hunk, re.M)) for sign in "-+"]
        for hunk in diff.split("@@\n")
    ]


@pytest.fixture
def apply_edits(monkeypatch):
    """Return a function that reloads the module `uxrec` from an edited copy of its source."""

    def apply(edits):
        source = (ROOT / "uxrec.py").read_text("utf-8")
        for old, new in edits:
            assert source.count(old) == 1
            source = source.replace(old, new)
        for name, value in list(vars(uxrec).items()):
            monkeypatch.setitem(vars(uxrec), name, value)  # so that it is restored after the test
        exec(compile(source, "uxrec.py", "exec"), vars(uxrec))
        choices = dict(train.Settings.__dataclass_fields__["weighting"].metadata)
        choices["choices"] = uxrec.UncertaintyLoss.WEIGHTINGS
        monkeypatch.setattr(train.Settings.__dataclass_fields__["weighting"], "metadata", choices)

    return apply


def train_and_reload(model, directory, recipe, **flags):
    """Return the test scores and the log, after checking that the saved run scores the same."""
    flags = RECIPES[recipe] | flags
    scores = make_run(model, directory, recipe=recipe, precision="fp32", **flags).fit_and_score()
    rescored = rescore.score_path(directory, device="cpu", precision="fp32")
    assert rescored == {key: scores[key] for key in rescored}
    assert uxrec.load(directory).explain("a new user", "hotel0").new_user
    return scores, [json.loads(line) for line in (directory / "log.jsonl").open()]


@parametrize("recipe, name", [("paper", "length"), ("default", "item"), ("paper", "loss")])
def test_a_third_task_of_any_name_has_its_own_scores(
    tiny_gpt2, tmp_path, apply_edits, recipe, name
):
    edits = read_documented_edit("A third task")
    apply_edits([(old, new.replace('"length"', f'"{name}"')) for old, new in edits])
    scores, log = train_and_reload(tiny_gpt2, tmp_path, recipe)
    last = log[-1]
    assert last["loss"] == approx(last["text"] + last["rating"] + last[f"{name}_loss"])
    assert last[f"train_{name}"] < log[0][f"train_{name}"] and last[f"lambda_{name}"] != 1
    assert scores[f"{name}_loss"] == approx(log[scores["best_epoch"] - 1][f"{name}_loss"], rel=0.5)
    assert f"{name}_loss" in "".join(metrics.format_table(scores))
    lines = (tmp_path / "generated.txt").read_text("utf-8").splitlines()[1::3]
    assert scores["length"] == approx(np.mean([len(line.split()) for line in lines]))


def test_a_task_named_item_does_not_change_item_bits(tiny_gpt2, tmp_path, apply_edits):
    item_bits = []
    for name in ("length", "item"):
        edits = read_documented_edit("A third task")
        apply_edits([(old, new.replace('"length"', f'"{name}"')) for old, new in edits])
        run = make_run(tiny_gpt2, tmp_path / name, recipe="paper", max_steps=1)
        run.fit()
        item_bits.append(run.history.epochs[0]["item_bits"])
    assert item_bits[0] == item_bits[1]


@parametrize("recipe", RECIPES)
def test_a_weighting_with_state_logs_the_weights_in_use(tiny_gpt2, tmp_path, apply_edits, recipe):
    apply_edits(read_documented_edit("A weighting with state"))
    _, (first, second, third) = train_and_reload(tiny_gpt2, tmp_path, recipe, weighting="dwa")
    ratios = torch.tensor([second[key] / first[key] for key in ("train_text", "train_rating")])
    expected = (2 * (ratios / 2).softmax(0)).tolist()
    assert [third["weight_text"], third["weight_rating"]] == approx(expected)
    assert second["weight_text"] == 1 != third["weight_text"]


@parametrize("recipe", RECIPES)
def test_an_mlp_predicts_ratings(tiny_gpt2, tmp_path, apply_edits, recipe):
    apply_edits(read_documented_edit("An MLP"))
    scores, _ = train_and_reload(tiny_gpt2, tmp_path, recipe, epochs=6 if recipe == "paper" else 1)
    assert scores["rmse"] < 1.1 * scores["controls"]["mean + biases"]["rmse"]


def test_a_rating_function_that_cannot_fit_the_factorisation_is_refused(
    tiny_gpt2, tmp_path, apply_edits
):
    apply_edits([(".sum(1)  # Eq. 6", ".sum(1).sigmoid() + 3")])
    with raises(data.InputError, match="UXRec.rate cannot reproduce.*--mf-rank 0"):
        make_run(tiny_gpt2, tmp_path).set_up()


@parametrize("recipe", RECIPES)
def test_two_prompt_vectors_per_id_give_the_plain_log_probabilities(
    tiny_gpt2, tmp_path, apply_edits, recipe
):
    apply_edits(read_documented_edit("Two prompt vectors"))
    train_and_reload(tiny_gpt2, tmp_path, recipe, epochs=1, cut_vocabulary=False)
    recommender, dataset = uxrec.load(tmp_path, "cpu", "fp32"), data.load("demo")
    model, rows = recommender.model, np.arange(40)
    assert torch.allclose(model.user_styles.weight[80], model.user_styles.weight[:80].mean(0))
    tokenized = train.TokenizedData(dataset, recommender.tokenizer, recommender.catalog)
    batch = tokenized.batch(rows)
    nll = uxrec.plain_nll(model.lm, model.prompt(batch.users, batch.items), batch, model.eos).sum(1)
    assert model(batch).nll == approx(nll, abs=1e-3)
    pairs = dataset.users[rows], dataset.items[rows]
    log_p = likelihood.compute_log_probabilities(model, *pairs, tokenized.tokens[rows])
    assert log_p == approx(-nll, abs=1e-3)


@parametrize(
    "heading, flags, cause",
    [
        ("A third task", {}, "tensor 'length.bias' has shape .1,.; UXRec expects no such tensor"),
        ("A weighting with state", {"weighting": "dwa"}, "no weighting 'dwa'"),
    ],
)
def test_an_edited_models_checkpoint_names_the_difference(
    tiny_gpt2, tmp_path, apply_edits, heading, flags, cause
):
    apply_edits(read_documented_edit(heading))
    make_run(tiny_gpt2, tmp_path, recipe="paper", max_steps=1, **flags).fit()
    apply_edits([])
    with raises(OSError, match=f"{cause}.*source code that trained it"):
        uxrec.load(tmp_path)


def test_a_bug_in_the_model_keeps_its_exception(tiny_gpt2, default_run, tmp_path, apply_edits):
    apply_edits([("self.users = gpt2.embedding", "self.users = gpt2.embeding")])
    with raises(AttributeError, match="embeding"):
        uxrec.load(default_run)
    apply_edits([("nll = self.compute_token_losses(", "nll, _ = self.compute_token_losses(")])
    with raises(ValueError, match="too many values"):
        train.main(["--model", tiny_gpt2, "--out", str(tmp_path)])
