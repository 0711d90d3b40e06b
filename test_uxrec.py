"""The paper, equation by equation, as tests: `pytest test_uxrec.py`. `pytest` runs the rest too.

They run offline on a tiny GPT-2. Those that need more skip without it: real weights that are
already on the disk, the directory in UXREC_TEST_DATA, or transformers. Helpers are at the end.
"""

import copy
import functools
import inspect
import io
import itertools
import json
import math
import os
import pickle
import random
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx, raises

import data
import gpt2
import metrics
import train
import uxrec

ROOT = Path(__file__).parent
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
parametrize = pytest.mark.parametrize

# ---- The equations ----


def test_eqs_1_and_2_a_prompt_is_the_tables_times_one_hot_vectors():
    model = make_small_model()
    u, i = model.prompt(torch.tensor([3]), torch.tensor([2]))[0]
    assert torch.allclose(u, model.users.weight.T @ torch.eye(7)[3])
    assert torch.allclose(i, model.items.weight.T @ torch.eye(5)[2])


def test_eq_3_a_token_is_scored_by_the_softmax_of_the_state_before_it():
    model, batch = make_small_model().eval(), make_random_batch(0, size=1)
    tokens = batch.targets[0].tolist()
    x = embed_inputs(model, batch.users[0], batch.items[0], tokens[:-1])
    z = np.exp(compute_numpy_logits(model.lm, x.detach().numpy())[2:])
    z /= z.sum(1, keepdims=True)
    nll = uxrec.plain_nll(model.lm, model.prompt(batch.users, batch.items), batch, model.eos)
    assert nll[0].tolist() == approx(-np.log(z[range(len(tokens)), tokens]), abs=1e-4)


def test_eq_4_averages_within_each_sentence_first():
    model = make_small_model()
    tokens = np.array([[1, 49, 49], [1, 2, 3]])
    batch = uxrec.make_batch(np.zeros(2), np.zeros(2), np.zeros(2), tokens, 49)
    model.lm.nll = lambda hidden, targets, _: targets.float()  # a token's loss is its number
    assert model(batch).tasks[0].item() == approx(((1 + 49) / 2 + (1 + 2 + 3 + 49) / 4) / 2)


def test_eq_5_greedy_follows_a_table_of_scores_and_drops_finished_rows():
    targets = [[1, 2, 0], [0], [2, 2, 2, 2]]  # 0 is EOS
    requested = []

    def step(rows, output_tokens):
        requested.append(rows.tolist())
        assert output_tokens.tolist() == [targets[row][: output_tokens.shape[1]] for row in rows]
        return np.eye(3)[[targets[row][output_tokens.shape[1]] for row in rows]]

    assert uxrec.greedy(step, 3, eos=0, limit=4) == [[1, 2], [], [2, 2, 2, 2]]
    assert requested == [[0, 1, 2], [0, 2], [0, 2], [2]]


def test_greedy_continues_the_start_tokens_and_maps_columns_through_a_vocabulary():
    def step(rows, tokens):  # column 1 until there are three tokens, then column 0
        return np.tile([1, 0] if tokens.shape[1] == 3 else [0, 1], (len(rows), 1))

    assert uxrec.greedy(step, 2, 0, [4], 5, vocabulary=[0, 7]) == [[4, 7, 7]] * 2


def test_eqs_6_and_7_the_rating_is_a_dot_product_under_squared_error():
    model = make_small_model()
    model.users.weight.data[:], model.items.weight.data[:] = 0.5, 0.25  # 32 * 0.125 = 4
    batch = make_random_batch(0, size=2)._replace(ratings=torch.tensor([5.0, 1.0]))
    assert model.rate(batch.users, batch.items).tolist() == [4, 4]
    assert model(batch).tasks[1].item() == (1 + 9) / 2


@parametrize(
    "form, expected",
    [
        ("fixed", 2 * 3 + 0.5 * 5),
        ("kendall", 3 / 8 + math.log(2) + 5 / 0.5 + math.log(0.5)),
        ("uncertainty", 3 / 8 + math.log(5) + 5 / 0.5 + math.log(1.25)),
    ],
)
def test_eqs_8_9_and_10_by_hand(form, expected):
    weighting = uxrec.UncertaintyLoss(2, form, (2, 0.5))
    assert weighting(*torch.tensor([3.0, 5.0])).item() == approx(expected)
    assert weighting.lambdas.requires_grad == (form != "fixed")


def test_eq_10_lambda_reaches_its_closed_form_for_any_number_of_tasks():
    weighting, L = uxrec.UncertaintyLoss(3), torch.tensor([0.3, 1.0, 4.0])
    for _ in range(300):
        (gradient,) = torch.autograd.grad(weighting(*L), weighting.lambdas)
        weighting.lambdas.data -= 0.1 * gradient
    assert torch.allclose(weighting.lambdas**2, (L + (L**2 + 8 * L).sqrt()) / 4, atol=1e-4)


@parametrize("form", ["uncertainty", "kendall"])
def test_a_loss_of_zero_and_a_lambda_past_zero_stay_finite(form):
    assert uxrec.UncertaintyLoss(2, form, (0, -1))(*torch.zeros(2)).isfinite()


@parametrize("initial", [0, 0.001, -0.001])
def test_a_lambda_below_its_floor_grows_when_the_loss_does(initial):
    weighting = uxrec.UncertaintyLoss(1, initial=[initial])
    optimizer = torch.optim.Adam(weighting.parameters(), 1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        weighting(torch.ones(())).backward()
        optimizer.step()
    assert weighting.lambdas.abs() > 0.05


def test_eq_3_is_right_in_bf16_with_logits_near_minus_100():
    model, batch = make_small_model().eval(), make_random_batch(0)
    model.lm.wte.weight.data[:, 0], model.lm.ln_f.bias.data[0] = 2, -50
    model.lm.ln_f.weight.data[0] = 0
    prompt = model.prompt(batch.users, batch.items)
    exact = uxrec.plain_nll(model.lm, prompt, batch, model.eos)
    with gpt2.autocast(prompt.device, "bf16"):
        assert (uxrec.plain_nll(model.lm, prompt, batch, model.eos) - exact).abs().max() < 0.02
    model.lm.wte.weight.data[:, 1:] *= 2000  # some targets' probabilities are now below 1e-45
    assert uxrec.plain_nll(model.lm, prompt, batch, model.eos).isfinite().all()


def test_eqs_11_to_13_and_the_other_feature_metrics_by_hand():
    outputs = split_words("pool and gym", "pool and gym", "pool pool", "front desk")
    features = {"pool", "gym", "bar", "front desk"}
    assert metrics.usr(outputs) == 3 / 4
    assert metrics.fcr(outputs, features) == 2 / 4
    assert metrics.div(outputs, features) == (2 + 1 + 1) / 6
    assert metrics.fmr(outputs, ["gym", "bar", "pool", "front desk"]) == 2 / 4
    assert metrics.grounded(outputs, features, [{"pool"}, set(), {"pool"}, set()]) == 2 / 5


# ---- Training: section IV-B ----


def test_the_paper_recipe_is_section_iv_b(tiny_gpt2, tmp_path):
    run = set_up_run(tiny_gpt2, tmp_path, max_steps=1)
    run.fit()
    s, groups = run.settings, run.optimizer.param_groups
    assert (s.batch_size, s.epochs, s.patience, s.dropout) == (128, 50, 5, 0.1)
    assert type(run.optimizer) is torch.optim.Adam and len(run.sampled_parts["train"]) == 1280
    assert {(group["lr"], group["weight_decay"]) for group in groups} == {(1e-3, 0)}
    assert sum(len(group["params"]) for group in groups) == len(list(run.model.parameters()))
    assert train.Settings(recipe="paper", lr=0.5).lr == 0.5


def test_the_paper_recipe_starts_at_random_and_trains_on_raw_ratings_and_all_tokens(
    tiny_gpt2, tmp_path
):
    run = set_up_run(tiny_gpt2, tmp_path)
    for table in run.model.users.weight, run.model.items.weight:
        assert table.abs().max() <= 0.1 and table.std(0).min() > 0.04  # uniform, in every column
    rows = run.parts["train"][:8]
    assert run.tokenized.batch(rows).ratings.tolist() == run.dataset.ratings[rows].tolist()
    assert run.model.dot_scale == 1 and not run.checkpoint.vocabulary


def test_the_rate_is_constant_in_the_paper_and_id_lr_factor_multiplies_it(tiny_gpt2, tmp_path):
    run, rates = set_up_run(tiny_gpt2, tmp_path, max_steps=4, id_lr_factor=3.0), []
    weights = run.model.users.weight, run.model.items.weight, run.model.lm.ln_f.bias

    def record_call(optimizer, *_):
        lr_by_parameter = {
            id(p): group["lr"] for group in optimizer.param_groups for p in group["params"]
        }
        rates.append([lr_by_parameter[id(weight)] for weight in weights])

    run.optimizer.register_step_pre_hook(record_call)
    run.fit()
    assert rates == [approx([3e-3, 3e-3, 1e-3])] * 4


def test_training_has_dropout_and_its_own_rows_and_validation_has_neither(tiny_gpt2, tmp_path):
    run, rows_by_has_dropout = set_up_run(tiny_gpt2, tmp_path, epochs=2), {True: [], False: []}
    batch, pairs = run.tokenized.batch, []
    run.tokenized.batch = lambda rows, *rest: pairs.append(rows.tolist()) or batch(rows, *rest)

    def record_call(dropout, inputs, output):
        if pairs:
            rows_by_has_dropout[not torch.equal(inputs[0], output)] += pairs.pop()

    run.model.lm.dropout.register_forward_hook(record_call)
    run.fit()
    assert sorted(rows_by_has_dropout[True]) == sorted(2 * run.parts["train"].tolist())
    assert sorted(rows_by_has_dropout[False]) == sorted(2 * run.parts["validation"].tolist())


def test_fit_needs_no_other_call_and_shuffles_each_epoch_differently(tiny_gpt2, tmp_path):
    run, batches = make_run(tiny_gpt2, tmp_path, epochs=2, batch_size=640), []
    train_on_rows = run.train_on_rows
    run.train_on_rows = lambda rows: batches.append(set(rows)) or train_on_rows(rows)
    run.fit()
    assert batches[0] | batches[1] == batches[2] | batches[3] == set(run.parts["train"])
    assert 250 < len(batches[0] & batches[2]) < 390  # 320 is expected
    assert uxrec.read_model(tmp_path)[0].users.weight.equal(run.model.users.weight)


def test_the_epoch_is_chosen_by_both_validation_losses_and_perplexity_is_exp(tiny_gpt2, tmp_path):
    run = set_up_run(tiny_gpt2, tmp_path, max_steps=1, precision="fp32")
    run.fit()
    batch = run.tokenized.batch(run.parts["validation"])
    losses, (epoch,) = run.model.eval()(batch), run.history.epochs
    assert epoch["loss"] == approx(losses.tasks.sum().item(), rel=1e-5)
    assert epoch["ppl"] == approx(math.exp(losses.nll.sum().item() / batch.lengths.sum()), rel=1e-4)
    clipped = run.model.rate(batch.users, batch.items).clamp(*np.sort(run.dataset.ratings)[[0, -1]])
    assert epoch["rmse"] ** 2 == approx(F.mse_loss(clipped, batch.ratings).item(), rel=1e-5)


@parametrize("ignored, used", [("user", "item"), ("item", "user")])
def test_a_vector_that_the_model_ignores_scores_0_bits(tiny_gpt2, tmp_path, ignored, used):
    run = set_up_run(tiny_gpt2, tmp_path, precision="fp32")
    getattr(run.model, f"{ignored}s").weight.data.fill_(0.1)
    actual = run.tokenized.evaluate(run.make_predictor(), run.parts["test"], seed=0)
    assert actual[f"{ignored}_bits"] == 0 != actual[f"{used}_bits"]


def test_a_vector_without_which_a_sentence_is_half_as_likely_scores_1_bit(tiny_gpt2, tmp_path):
    run = set_up_run(tiny_gpt2, tmp_path)
    rows = np.flatnonzero(run.dataset.items == 3)
    run.model.compute_token_losses = lambda batch: (batch.items[:, None] != 3) * math.log(2)
    assert run.tokenized.evaluate(run.make_predictor(), rows, seed=0)["item_bits"] == approx(1)


def test_training_preserves_the_callers_rng_state(tiny_gpt2, tmp_path):
    before = torch.manual_seed(123).get_state()
    make_run(tiny_gpt2, tmp_path, max_steps=2).fit_and_score()
    assert torch.equal(torch.get_rng_state(), before)


def test_the_papers_sets_take_the_papers_recipe_by_default():
    assert train.Settings(data="TripAdvisor").epochs == 50
    assert train.Settings(data="yelp").out == "runs/yelp-paper"
    assert train.Settings(data="yelp", recipe="default").epochs == 1
    assert train.Settings(data="a.csv").recipe == "default"


def test_the_paper_recipe_learns_synthetic_preferences_and_ratings(tiny_gpt2, tmp_path):
    scores = make_run(tiny_gpt2, tmp_path, lr=1e-2, epochs=40).fit_and_score()
    controls = scores["controls"]
    assert scores["fmr"] > 0.95 > 0.3 > controls["shuffled"]["fmr"]
    assert scores["bleu4"] > controls["constant sentence"]["bleu4"] + 20
    assert max(scores["rmse"], controls["mean + biases"]["rmse"]) < controls["mean rating"]["rmse"]
    assert scores["item_bits"] > 2 and scores["user_bits"] > 2
    rescored = metrics.score(*metrics.read_generated(tmp_path / "generated.txt"))
    assert rescored == {key: scores[key] for key in rescored}


def test_training_stops_five_epochs_after_the_best_and_scores_that_one(
    tiny_gpt2, tmp_path, monkeypatch
):
    losses, states = iter([5, 6, 4, 5, 5, 5, 5, 5, 0]), []

    def evaluate(tokenized, predictor, *_):
        states.append(predictor.model.items.weight.detach().clone())
        return {"text": next(losses), "rating": 0, "ppl": 1, "item_bits": 0, "user_bits": 0}

    monkeypatch.setattr(train.TokenizedData, "evaluate", evaluate)
    scores = make_run(tiny_gpt2, tmp_path, batch_size=1280).fit_and_score()
    assert (scores["epochs"], scores["best_epoch"]) == (8, 3)
    assert torch.equal(states[-1], states[2]) and not torch.equal(states[-1], states[-2])


def test_freeze_lm_changes_the_prompts_and_no_tensor_of_gpt2(tiny_gpt2, tmp_path):
    run = set_up_run(tiny_gpt2, tmp_path, freeze_lm=True, max_steps=3)
    users = run.model.users.weight.detach().clone()
    run.fit()
    before, after = gpt2.GPT2.from_pretrained(tiny_gpt2).state_dict(), run.model.lm.state_dict()
    assert all(torch.equal(before[key], after[key]) for key in before)
    assert not torch.equal(users, run.model.users.weight)


def test_a_rating_weight_of_zero_drops_the_rating_task(tiny_gpt2, tmp_path):
    run = set_up_run(tiny_gpt2, tmp_path, weighting="fixed", rating_weight=0, max_steps=1)
    losses = run.model(run.tokenized.batch(run.parts["train"][:8]))
    run.fit()
    (epoch,) = run.history.epochs
    assert losses.total == losses.tasks[0] and epoch["loss"] == epoch["text"]


def test_init_from_takes_the_weights_but_not_adams_state_or_lambda(tiny_gpt2, tmp_path):
    (first := make_run(tiny_gpt2, tmp_path / "first", max_steps=3)).fit()
    second = set_up_run(tiny_gpt2, tmp_path / "second", init_from=first.settings.out)
    expected = first.model.state_dict()
    assert expected["weighting.lambdas"].tolist() != [1, 1]
    expected["weighting.lambdas"] = torch.ones(2)
    torch.testing.assert_close(second.model.state_dict(), expected, rtol=0, atol=0)
    assert not second.optimizer.state and second.history.step == 0


def test_init_from_refuses_other_ids_another_split_or_model_and_a_changed_run(
    tiny_gpt2, layout_directory, tmp_path
):
    make_run(tiny_gpt2, first := tmp_path / "first", max_steps=1).fit()
    data.write_dataset(data.Dataset("fewer", data.demo()[:400]), tmp_path / "fewer")
    flags = dict(init_from=str(first), max_steps=1, resume=True)
    for change, cause in [
        (dict(data=str(tmp_path / "fewer")), "other user or item IDs"),
        (dict(split=2), "--split 1"),
        (dict(data=str(layout_directory)), "other records or index files"),
        (dict(model=str(shutil.copytree(tiny_gpt2, tmp_path / "other"))), "another model"),
    ]:
        with raises(data.InputError, match=f"--init-from .*first: that run has {cause}"):
            set_up_run(tiny_gpt2, tmp_path / "second", **flags | change)
    make_run(tiny_gpt2, tmp_path / "second", **flags).fit()
    shutil.rmtree(first)
    make_run(tiny_gpt2, first, max_steps=2).fit()
    with raises(data.InputError, match="cannot resume.*changed: init_from"):
        make_run(tiny_gpt2, tmp_path / "second", **flags).fit()
    shutil.rmtree(first)  # resume.pt has all the weights
    assert make_run(tiny_gpt2, tmp_path / "second", **flags).fit_and_score()["epochs"] == 1
    with raises(data.InputError, match="--init-from must be a run directory"):
        make_run(tiny_gpt2, tmp_path / "third", **flags)


def test_a_user_that_the_sampled_sentences_omit_gets_the_mean_vector(tiny_gpt2, tmp_path):
    (run := make_run(tiny_gpt2, tmp_path, sentences=40, max_steps=1)).fit()
    cold_users, users = run.checkpoint.catalog.cold_users, run.model.users.weight
    assert len(cold_users) >= 40 and torch.allclose(users[cold_users], users.mean(0), atol=1e-6)


def test_keep_epoch_overrides_validation(tiny_gpt2, tmp_path):
    (run := make_run(tiny_gpt2, tmp_path, keep_epoch=2, patience=1, batch_size=1280)).fit()
    losses = [epoch["loss"] for epoch in run.history.epochs]
    assert len(losses) == 3 and losses[2] < losses[1] and run.history.get_best_epoch() == 2
    assert not uxrec.read_model(tmp_path)[0].users.weight.equal(run.model.users.weight)


@parametrize("temperature", [0.5, 2.0])
def test_sampling_follows_the_softmax_at_its_temperature_and_repeats_by_seed(temperature):
    logits = torch.tensor([0.0, 1.0, 2.0, -math.inf])

    def sample(seed):
        step = uxrec.Sampler(temperature, seed).add_noise(lambda rows, _: logits.expand(9000, 4))
        return [tokens[0] for tokens in uxrec.greedy(step, 9000, eos=3, limit=1)]

    expected = (logits / temperature).softmax(0).tolist()
    assert np.bincount(sample(0), minlength=4) / 9000 == approx(expected, abs=0.02)
    assert sample(0) == sample(0) != sample(1)


# ---- GPT-2, and each fast path against its plain version ----


def compute_numpy_logits(lm, x):
    """GPT-2 as its authors describe it: input vectors (T, D) to logits (T, V)."""
    w = {name: tensor.double().numpy() for name, tensor in lm.state_dict().items()}

    def apply_linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def apply_layer_norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def attend(q, k, v):
        weights = np.tril(np.exp(q @ k.T / math.sqrt(q.shape[1])))
        return weights / weights.sum(1, keepdims=True) @ v

    x = x + w["wpe.weight"][: len(x)]
    for h in (f"h.{n}" for n in range(lm.config.n_layer)):
        qkv = np.split(apply_linear(apply_layer_norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"), 3, 1)
        heads = map(attend, *(np.split(part, lm.config.n_head, 1) for part in qkv), strict=True)
        x = x + apply_linear(np.hstack(list(heads)), f"{h}.attn.c_proj")
        y = apply_linear(apply_layer_norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        gelu = y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))
        x = x + apply_linear(gelu, f"{h}.mlp.c_proj")
    return apply_layer_norm(x, "ln_f") @ w["wte.weight"].T


def test_gpt2_equals_its_numpy_reference():
    lm, ids = (
        make_small_model().lm.double().eval().requires_grad_(False),
        torch.tensor([3, 1, 4, 1, 5]),
    )
    for weight in lm.parameters():
        weight.normal_(std=0.3)
    assert lm(ids[None])[0].numpy() == approx(
        compute_numpy_logits(lm, lm.wte(ids).numpy()), abs=1e-9
    )


@parametrize("device", DEVICES)
@parametrize("seed", range(4))
def test_the_packed_loss_and_its_gradients_equal_the_plain_ones(device, seed):
    plain, batch = make_small_model(seed), make_random_batch(seed, size=1 + 4 * seed)
    if seed % 2:  # a vocabulary that is cut to the batch's tokens and a few more
        batch = batch._replace(
            vocabulary=torch.cat((batch.targets.flatten(), torch.arange(3))).unique()
        )
    fast = copy.deepcopy(plain).to(device)
    plain.compute_token_losses = lambda b: uxrec.plain_nll(
        plain.lm, plain.prompt(*b[:2]), b, plain.eos
    )
    expected, total = plain(batch).total, fast(batch.to(torch.device(device))).total
    assert total.item() == approx(expected.item(), rel=1e-5)
    (total.cpu() + expected).backward()
    for actual, reference in zip(fast.parameters(), plain.parameters(), strict=True):
        assert torch.allclose(actual.grad.cpu(), reference.grad, atol=1e-5)


@parametrize("device", DEVICES)
@parametrize("start", [[], [4, 7]])
def test_cached_decoding_equals_reading_each_sentence_again(device, start):
    model = make_small_model().eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.normal_(std=0.3)
    model.lm.wte.weight[49] *= 2
    pairs, expected = list(itertools.product(range(7), range(5))), []
    for user, item in pairs:
        tokens = list(start)
        while (
            len(tokens) < 20
            and (best := model.lm(embed_inputs(model, user, item, tokens)[None])[0, -1].argmax())
            != 49
        ):
            tokens.append(int(best))
        expected.append(tokens)
    assert len({len(tokens) for tokens in expected}) > 2  # so rows do finish at different times
    assert model.to(device).generate(*torch.tensor(pairs, device=device).T, start) == expected


@parametrize("seed", range(3))
def test_cached_step_is_correct_for_any_sequence_of_calls(seed):
    """Rows are dropped, duplicated and reordered, and earlier tokens change, as in beam search."""
    rng, model = np.random.default_rng(seed), make_small_model().eval()
    prompt = model.prompt(torch.arange(4), torch.arange(4))
    step, rows, tokens = (
        uxrec.cached_step(model.lm, prompt, 49),
        np.arange(4),
        np.zeros((4, 0), int),
    )
    for _ in range(15):
        x = torch.cat(
            (prompt[rows], model.lm.wte(F.pad(torch.tensor(tokens), (1, 0), value=49))), 1
        )
        expected = model.lm(x)[:, -1].log_softmax(1)
        assert torch.allclose(step(rows, tokens).log_softmax(1), expected, atol=1e-4)
        indices = np.arange(len(rows))
        kept = [indices, indices[: len(rows) // 2 + 1], rng.choice(indices, 6)][rng.integers(3)]
        rows, tokens = rows[kept], np.column_stack((tokens[kept], rng.integers(49, size=len(kept))))
        if rng.random() < 0.2:
            tokens[0, 0] = rng.integers(49)


def test_a_kv_cache_refuses_to_exceed_its_capacity():
    lm, cache = make_small_model().lm, gpt2.KVCache(3)
    lm(torch.tensor([[1, 2, 3]]), cache)
    with raises(ValueError, match="4 positions exceed KVCache capacity 3"):
        lm(torch.tensor([[4]]), cache)


def test_a_head_cut_to_some_tokens_scores_them_as_the_whole_one_does():
    lm, hidden, vocabulary = make_small_model().lm, torch.randn(3, 32), [2, 17, 49]
    full_scores = lm.scorer(3)(hidden)
    lm.prepare_for_inference("fp32", vocabulary)
    assert torch.allclose(lm.scorer(3)(hidden), full_scores[:, vocabulary], atol=1e-5)


def test_the_two_tasks_gradients_can_be_compared():
    model = make_small_model()
    losses, items = model(make_random_batch(0)), model.items.weight
    text, rating, total = (
        torch.autograd.grad(loss, items, retain_graph=True)[0]
        for loss in (*losses.tasks, losses.total)
    )
    assert text.any() and torch.allclose(total, (text + rating) / 2, atol=1e-6)


def test_a_model_that_is_ready_for_inference_can_be_copied_and_saved():
    model, pairs = make_small_model(), torch.tensor([[0, 1], [2, 3]])
    names = model.state_dict().keys()
    model.prepare_for_inference("bf16")
    assert model.state_dict().keys() == names
    with gpt2.autocast(pairs.device, "bf16"):
        assert copy.deepcopy(model).generate(*pairs) == model.generate(*pairs)


@parametrize("queries", [1, 7])
def test_attention_in_explicit_form_equals_the_kernel_that_a_gpu_uses(queries):
    q, k, v = torch.randn(3, 4, 2, 7, 16, generator=torch.manual_seed(0))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, -queries:]
    attention = make_small_model().lm.h[0].attn
    assert torch.allclose(attention.attend(q[:, :, -queries:], k, v), expected, atol=1e-5)


def test_fast_dropout_drops_the_right_fraction_and_keeps_the_mean():
    torch.manual_seed(0)
    x = torch.ones(999, 401, requires_grad=True)
    y = gpt2.Dropout(0.1)(x)
    y.sum().backward()
    assert y.unique().tolist() == approx([0, 1 / 0.9])
    for lane in range(4):  # the four parts of a random number
        assert (y.flatten()[lane::4] == 0).float().mean() == approx(0.1, abs=0.004)
    assert torch.allclose(x.grad, y) and gpt2.Dropout(0.1).eval()(x) is x


SENTENCES = [
    "The hotel was clean, and the staff didn't mind.",
    " naïve 😀 <|endoftext|>\n\n 12,5  ",
]


@parametrize("name", ["gpt2", "distilgpt2"])
def test_real_weights_give_the_tokens_and_log_probabilities_of_transformers(name, monkeypatch):
    require_real_weights(name, monkeypatch)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    transformers = pytest.importorskip("transformers")
    try:
        local = dict(pretrained_model_name_or_path=gpt2.SIZES[name], local_files_only=True)
        reference = transformers.GPT2LMHeadModel.from_pretrained(**local).eval()
        their_tokenizer = transformers.GPT2Tokenizer.from_pretrained(**local)
    except OSError, ValueError:  # the second if only our download is there, with no merges.txt
        pytest.skip(f"transformers has not downloaded {name}")
    actual, tokenizer = gpt2.GPT2.from_pretrained(name), gpt2.load_tokenizer(name)
    rng = random.Random(0)
    noise = ["".join(rng.choices("ab 'sllT1.\n\té中😀\xa0\xad", k=30)) for _ in range(300)]
    for text in SENTENCES + noise:
        expected = their_tokenizer(text, split_special_tokens=True)["input_ids"]
        assert tokenizer.encode_ordinary(text) == expected
    for text in SENTENCES:
        ids = torch.tensor([tokenizer.encode_ordinary(text)])
        with torch.no_grad():
            difference = actual(ids).log_softmax(2) - reference(ids).logits.log_softmax(2)
        assert difference.abs().max() < 1e-3


# ---- Metrics ----


def test_known_metric_values():
    references = split_words(
        "the room was clean and the staff was friendly", "great location near the subway station"
    )
    outputs = split_words("the room was very clean", "the location is great and the staff is great")
    bleus = [metrics.bleu(references, outputs, n) for n in (1, 2, 4)]
    assert bleus == approx([46.553139, 26.877467, 0])
    assert metrics.rouge(references, outputs, 1) == approx([65, 53.571429, 58.333333])
    assert metrics.rouge(references, outputs, 2) == approx([25, 12.5, 16.666666])
    assert metrics.rouge(references, outputs, "L") == approx([51.111111, 38.888889, 37.205308])
    assert metrics.rmse([1, 5], [2, 2]) == approx(5**0.5) and metrics.mae([1, 5], [2, 2]) == 2


def test_words_are_split_as_the_published_scorers_do():
    expected = "It 's ( very ) good , is n't it ? ! yes , no . ok ."
    assert metrics.words("It's (very) good,, isn't it??! yes:: no;; ok...") == expected.split()


@parametrize("seed", range(20))
def test_the_vectorised_metrics_equal_plain_loops(seed):
    rng = random.Random(seed)
    references, outputs = ([rng.choices("abc", k=rng.randrange(9)) for _ in range(8)] for _ in "ro")
    pairs, both = (
        metrics.SentencePairs(references, outputs),
        list(zip(references, outputs, strict=True)),
    )

    def count_bigrams(sentence):
        return Counter(itertools.pairwise(sentence))

    @functools.cache
    def compute_lcs_length(a, b):
        return (
            a
            and b
            and max(
                compute_lcs_length(a[1:], b),
                compute_lcs_length(a, b[1:]),
                compute_lcs_length(a[1:], b[1:]) + (a[0] == b[0]),
            )
            or 0
        )

    assert pairs.compute_lcs_lengths().tolist() == [
        compute_lcs_length(tuple(r), tuple(o)) for r, o in both
    ]
    assert np.minimum(*pairs.ngrams(2)[1:]).sum() == sum(
        (count_bigrams(r) & count_bigrams(o)).total() for r, o in both
    )
    recalls = [
        len(count_bigrams(r) & count_bigrams(o)) / max(len(count_bigrams(r)), 1) for r, o in both
    ]
    assert pairs.rouge(2)[1] == approx(100 * np.mean(recalls))
    shared_features = [len(set(a) & set(b) - {"c"}) for a, b in itertools.combinations(outputs, 2)]
    assert metrics.div(outputs, ["a", "b"]) == approx(np.mean(shared_features))
    bleus = [metrics.bleu(references, [output] * 8, 1) for output in outputs]
    assert bleus[outputs.index(metrics.best_constant(outputs, references))] == approx(max(bleus))


def test_empty_outputs_one_pair_and_unequal_lengths():
    scores = metrics.score([["a"]], [[]], ["a"])
    assert {key for key, value in scores.items() if value != 0} == {"n", "usr"}
    assert metrics.score([[]], [[]])["bleu1"] == 0
    with raises(ValueError, match="2 references with 1 outputs"):
        metrics.score([["a"], ["b"]], [["a"]])
    with raises(ValueError, match="nothing to score"):
        metrics.score([], [])


def test_generated_txt_is_read_by_position(tmp_path):
    (file := tmp_path / "generated.txt").write_bytes(b"\xef\xbb\xbfa\r\n\r\n\r\nb\r\nc")
    assert metrics.read_generated(file) == ([["a"], ["b"]], [[], ["c"]])
    for text, cause in [
        ("a\nb\nc\n", "line 3"),
        ("a\nb\n\nc\n", "no output"),
        ("\n", "empty"),
        ("a\nb\n\n\nc\nd\n\n\n", "line 6"),
    ]:
        file.write_text(text)
        with raises(ValueError, match=f"generated.txt.*{cause}"):
            metrics.read_generated(file)


@parametrize(
    "text",
    [
        "a b\ncontext\na c\n\nd\ncontext\n\n\n",
        "<bos> a b <eos>\n<bos> a c<eos> x <pad>\n\n<bos> d <eos>\n<bos> <eos>\n\n",
        "a b\n<|endoftext|>a c<|endoftext|><|endoftext|>\n\nd\n<s></s>\n",
    ],
)
def test_context_lines_and_special_tokens_are_not_scored(tmp_path, text):
    (file := tmp_path / "generated.txt").write_text(text)
    assert metrics.read_generated(file) == ([["a", "b"], ["d"]], [["a", "c"], []])


def test_sides_that_differ_in_capitals_or_final_punctuation_get_a_warning():
    plain = [metrics.words("the room was clean")] * 3
    written = [metrics.words("The room was clean."), [], metrics.words("A view!")]
    warning = metrics.describe_style_mismatch(plain, written)
    assert "100% of outputs and 0% of references have a capital" in warning and "final" in warning
    assert not metrics.describe_style_mismatch(written, written)
    assert not metrics.describe_style_mismatch(written, [[], [], []])


def test_the_authors_output_gets_the_authors_scores(monkeypatch, capsys):
    directory = get_test_data("published")
    flags = directory / "generated.txt", "--features", directory / "features.txt", "--json"
    scores = json.loads(call_main(metrics, monkeypatch, capsys, *flags))
    assert scores == approx(gpt2.read_json(directory / "expected.json"), abs=1e-4)


# ---- The paper's data ----


def test_a_directory_its_pickle_and_its_zip_are_one_set_with_the_published_split(layout_directory):
    layout_directory.with_suffix(".zip").write_bytes(zip_directory(layout_directory))
    for path in (
        layout_directory,
        layout_directory / "reviews.pickle",
        layout_directory.with_suffix(".zip"),
    ):
        dataset = data.load(str(path))
        assert dataset.records == data.demo() and dataset.split(1)["test"].tolist() == [4, 5]


@parametrize("seed", data.SPLITS)
def test_a_split_is_8_1_1_and_trains_every_user_and_item(seed):
    users, items = np.random.default_rng(seed).integers(150, size=(2, 500))
    parts = data.make_split(users, items, seed, "x")
    assert [len(parts[part]) for part in data.PARTS] == [400, 50, 50]
    assert sorted(np.concatenate(list(parts.values()))) == list(range(500))
    assert set(users[parts["train"]]) == set(users) and set(items[parts["train"]]) == set(items)
    with raises(ValueError, match="sparse.*500 users"):
        data.make_split(np.arange(500), items, seed, "x")


def test_the_five_splits_differ_and_each_is_the_same_everywhere():
    demo = data.load("demo")
    tests = [set(demo.split(n)["test"]) for n in data.SPLITS]
    assert all(len(a & b) < 40 for a, b in itertools.combinations(tests, 2))
    int32_parts = {
        part: rows.astype(np.int32) for part, rows in demo.split(1).items()
    }  # as on Windows
    assert demo.hash_split(int32_parts).digest() == demo.hash_split(demo.split(1)).digest()


@parametrize(
    "rows, cause",
    [
        ("2 4", "already"),
        ("4 4", "already"),
        ("1600", "0 to 1599"),
        ("-1", "0 to"),
        ("x", "not a list"),
        ("", "empty"),
    ],
)
def test_index_files_that_overlap_or_point_past_the_end_are_refused(layout_directory, rows, cause):
    (layout_directory / "1" / "test.index").write_text(rows)
    with raises(ValueError, match=f"test.index.*{cause}"):
        data.load(str(layout_directory)).split(1)


def test_index_files_are_used_beside_a_renamed_pickle_if_they_cover_it(tmp_path):
    data.write_dataset(demo := data.load("demo"), tmp_path)
    for split in data.SPLITS[:-1]:
        shutil.rmtree(tmp_path / str(split))
    (tmp_path / "5").rename(tmp_path / "0")
    dataset = data.load(str((tmp_path / "reviews.pickle").rename(file := tmp_path / "new.pkl")))
    assert dataset.split(0)["test"].tolist() == demo.split(5)["test"].tolist()
    with raises(data.InputError, match="no split 1: its index files give 0"):
        dataset.split(1)
    rows = demo.to_pickles()["reviews.pickle"]
    for other_rows in rows[:99], rows * 2:
        file.write_bytes(pickle.dumps(other_rows))
        with raises(data.InputError, match="index files beside it.*its own directory"):
            data.load(str(file))


def test_a_template_may_have_more_than_four_fields():
    record = data.to_record(dict(user=1, item=2, rating=3, template=("a", "b", "c", 1, ["more"])))
    assert record[:7] == ("1", "2", 3, "a", "b", "c", 1)


@parametrize(
    "raw, cause",
    [
        (pickle.dumps([dict(user=10**5000, template=())]), "record 0: an integer has 16610 bits"),
        (b"\x80\x04})" + b"\x85" * 10**6 + b"K\x01s.", "nested too deeply"),  # {((((...)))): 1}
    ],
    ids=["integer", "nested key"],
)
def test_a_huge_integer_or_a_deeply_nested_key_in_a_pickle_is_refused(tmp_path, raw, cause):
    (tmp_path / "reviews.pickle").write_bytes(raw)
    with raises(data.InputError, match=cause):
        data.load(str(tmp_path))


# ---- Parts work alone, and accept other input types ----


def test_the_five_files_train_and_score_alone_and_name_what_needs_the_package(
    tiny_gpt2, layout_directory, tmp_path
):
    for name in ("uxrec.py", "gpt2.py", "metrics.py", "data.py", "train.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['uxrec_extras'] = None")
    run_isolated = functools.partial(run_python, cwd=tmp_path, PYTHONPATH=str(tmp_path))
    flags = dict(data=str(layout_directory), recipe="paper", max_steps=2, device="cpu")
    output = run_isolated(
        "train.py", "--model", tiny_gpt2, *(f"{train.format_flag(k)}={v}" for k, v in flags.items())
    )
    columns = *metrics.TABLE_III, "rmse", "mae", "ppl", "item_bits", "user_bits", "shuffled"
    assert set(columns) <= set(output.split())
    scores = gpt2.read_json(tmp_path / "runs/set-paper/metrics.json")
    in_process_scores = make_run(tiny_gpt2, tmp_path / "here", **flags).fit_and_score()
    assert all(scores[key] == in_process_scores[key] for key in columns[:-1])
    if data.has_extras():
        assert uxrec.load(tmp_path / "runs/set-paper").recommend("guest0", 1)[0].generated
    for command in ("train.py", "data.py train.py", "uxrec.py runs/set-paper --user a"):
        with raises(AssertionError, match="^error: .* needs the package uxrec_extras/"):
            run_isolated(*command.split())


def test_metrics_py_works_alone_with_only_numpy(tmp_path):
    shutil.copy(ROOT / "metrics.py", tmp_path)
    block = "import sys; sys.modules.update(torch=None, tiktoken=None); import metrics"
    assert (
        run_python("-c", f"{block}; print(metrics.score([['a']], [['a']])['bleu1'])", cwd=tmp_path)
        == "100.0\n"
    )


def test_gpt2_py_generates_text_alone(tiny_gpt2, tmp_path):
    shutil.copy(ROOT / "gpt2.py", tmp_path)
    model, tokenizer = gpt2.GPT2.from_pretrained(tiny_gpt2), gpt2.load_tokenizer(tiny_gpt2)
    ids = tokenizer.encode_ordinary("the pool")
    for _ in range(5):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    output = run_python("gpt2.py", "the pool", "--model", tiny_gpt2, "--tokens", 5, cwd=tmp_path)
    assert output == tokenizer.decode(ids) + "\n"


def test_the_uncertainty_loss_copies_out_as_one_class():
    names = {"torch": torch, "nn": torch.nn}
    exec(inspect.getsource(uxrec.UncertaintyLoss), names)
    assert names["UncertaintyLoss"](4)(*torch.ones(4)).item() == approx(4 * (0.5 + math.log(2)))


def test_the_model_needs_only_gpt2_py(tmp_path):
    for name in ("uxrec.py", "gpt2.py"):
        shutil.copy(ROOT / name, tmp_path)
    script = """import sys; sys.modules.update(uxrec_extras=None, data=None, metrics=None)
import gpt2, torch, uxrec
model = uxrec.UXRec(gpt2.GPT2(gpt2.Config(9, 32, 8, 1, 1)), 2, 2, 8, uxrec.UncertaintyLoss(2))
print(model.generate(torch.tensor([0]), torch.tensor([1]), [5, 6])[0][:2])"""
    assert run_python("-c", script, cwd=tmp_path) == "[5, 6]\n"


def test_make_batch_takes_lists_arrays_and_tensors():
    sentences = [[5, 0], [7, 8, 9]]  # token 0 is text
    tensors = [torch.tensor([*sentence, 49]) for sentence in sentences]
    for users, tokens in [
        ([0, 1], sentences),
        (np.arange(2), np.array([[5, 0, 49], [7, 8, 9]])),
        (np.array([1, 0])[::-1], sentences),
        (torch.arange(2), tensors),
        (torch.arange(2), torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)),
    ]:
        batch = uxrec.make_batch(users, users, [4, 5], tokens, 49).to("cpu")
        assert batch.targets.tolist() == [[5, 0, 49, 49], [7, 8, 9, 49]]
        assert batch.lengths.tolist() == [3, 4] and batch.users.tolist() == [0, 1]
    eos_padded = np.array([[5, 6, 0], [5, 49, 49]])
    assert uxrec.make_batch([0, 1], [0, 1], [4, 5], eos_padded, 49).lengths.tolist() == [4, 2]


@parametrize(
    "tokens, cause",
    [
        (torch.tensor([[5, 6, 0], [7, 8, 9]]), "padded with 0"),
        ([[5, 0, 0], [7, 8, 9]], "padded with 0"),
        ([[49, 5], [49, 6]], "do not add BOS"),
        ([[5], [6], [7]], r"must have shape \(3,\)"),
    ],
)
def test_make_batch_refuses_zero_padding_bos_and_unequal_sizes(tokens, cause):
    with raises(ValueError, match=cause):
        uxrec.make_batch([0, 1], [0, 1], [4, 5], tokens, 49)


def test_a_new_model_is_in_training_mode_throughout_and_decode_takes_a_tensor(tiny_gpt2):
    lm, tokenizer = gpt2.GPT2.from_pretrained(tiny_gpt2), gpt2.load_tokenizer(tiny_gpt2)
    model = uxrec.UXRec(lm, 2, 2, tokenizer.eot_token, uxrec.UncertaintyLoss(2))
    assert all(module.training for module in model.modules())
    assert gpt2.decode(tokenizer, torch.tensor(tokenizer.encode("the pool"))) == "the pool"


def test_metrics_refuse_strings_for_sentences_and_pair_a_column_with_a_row():
    for call in (
        lambda: metrics.score(["the room was clean"], ["great location"]),
        lambda: metrics.fmr(["the barn"], ["bar"]),
        lambda: metrics.fcr([["a"]], "bar"),
        lambda: metrics.usr(["ab"]),
    ):
        with raises(TypeError, match="string"):
            call()
    column = np.array([[1], [3], [5]], np.uint8)
    assert metrics.rmse([1, 3, 5], column) == 0 and metrics.mae(column, column[::-1]) == 8 / 3
    with raises(ValueError, match=r"\(3,\).*\(3, 3\)"):
        metrics.rmse([1, 3, 5], np.ones((3, 3)))


def test_the_uncertainty_loss_takes_one_number_for_each_task():
    weighting = uxrec.UncertaintyLoss(2)
    assert weighting(torch.ones(1), torch.ones(1, 1)) == weighting(*torch.ones(2))
    for call in (
        lambda: weighting(torch.ones(())),
        lambda: weighting(torch.ones(2), torch.ones(2)),
        lambda: uxrec.UncertaintyLoss(2, initial=(1, 2, 3)),
    ):
        with raises(ValueError, match="2 (losses|tasks)"):
            call()


def test_nll_ignores_a_target_of_minus_100_and_refuses_any_other_that_is_no_token():
    lm, hidden = make_small_model().lm, torch.randn(2, 32, requires_grad=True)
    targets = torch.tensor([7, -100])
    actual = lm.nll(hidden, targets)
    reference = F.cross_entropy(hidden @ lm.wte.weight.T, targets, reduction="none")
    assert torch.allclose(actual, reference)
    assert torch.allclose(
        *(torch.autograd.grad(x.sum(), hidden)[0] for x in (actual, reference)), atol=1e-6
    )
    for target in (-1, 50):
        with raises(RuntimeError, match="out of bounds"):
            lm.nll(hidden, torch.tensor([7, target]))
    for target in (3, 9):
        with raises(RuntimeError, match="out of bounds"):
            lm.nll(hidden, torch.tensor([7, target]), vocabulary=torch.tensor([2, 7]))


# ---- Helpers ----

TINY = dict(n_positions=32, n_embd=32, n_layer=2, n_head=2)


def encode_safetensors(tensors):
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for key, tensor in tensors.items():
        raw = tensor.contiguous().numpy().tobytes()
        offsets = [len(body), len(body) + len(raw)]
        header[key] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": offsets}
        body += raw
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    """A random GPT-2 in the hub's files. Its tokens are the bytes and the demo's words."""
    directory = tmp_path_factory.mktemp("tiny")
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    words = sorted({word for record in data.demo() for word in record.sentence.split()})
    tokens = [*map(chr, printable), *map(chr, range(256, 324)), "the", *("Ġ" + w for w in words)]
    vocab = {token: n for n, token in enumerate([*tokens, "<|endoftext|>"])}
    config = dict(TINY, vocab_size=len(vocab))
    torch.manual_seed(0)
    state = gpt2.GPT2(gpt2.Config(**config)).state_dict()
    state = {k: v.T if k.startswith("h.") and v.dim() == 2 else v for k, v in state.items()}
    state["wte.weight"] *= 5
    (directory / "model.safetensors").write_bytes(encode_safetensors(state))
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "vocab.json").write_text(json.dumps(vocab))
    return str(directory)


def make_run(tiny_gpt2, out, **flags):
    defaults = dict(model=tiny_gpt2, out=str(out), device="cpu", recipe="paper")
    return train.Run(train.Settings(**defaults | flags))


def set_up_run(tiny_gpt2, out, **flags):
    """A run of the paper's recipe that is ready for `fit`."""
    run = make_run(tiny_gpt2, out, **flags)
    run.set_up()
    return run


def get_test_data(name):
    if not (directory := os.environ.get("UXREC_TEST_DATA")):
        pytest.skip("UXREC_TEST_DATA is not set")
    return Path(directory, name)


def require_real_weights(name, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    try:
        return gpt2.fetch_file(name, "model.safetensors").parent
    except OSError:
        pytest.skip(f"{name} is not on the disk: python gpt2.py --model {name} Hello")


def make_small_model(seed=0, dropout=0.0, eos=49):
    torch.manual_seed(seed)
    lm = gpt2.GPT2(gpt2.Config(vocab_size=50, dropout=dropout, **TINY))
    return uxrec.UXRec(lm, 7, 5, eos, uxrec.UncertaintyLoss(2))


def make_random_batch(seed, size=9, eos=49):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, eos, size=(size, 20))
    tokens[np.arange(20) >= rng.integers(21, size=(size, 1))] = eos
    users, items, ratings = rng.integers(7, size=size), rng.integers(5, size=size), rng.random(size)
    return uxrec.make_batch(users, items, 1 + 4 * ratings, tokens, eos)


def embed_inputs(model, user, item, tokens):
    """[u, i, BOS, tokens] as vectors (3 + T, D)."""
    text = model.lm.wte(torch.tensor([model.eos, *tokens]))
    return torch.cat((model.users.weight[user, None], model.items.weight[item, None], text))


def split_words(*sentences):
    return [sentence.split() for sentence in sentences]


@pytest.fixture
def layout_directory(tmp_path):
    """The demo in the paper's layout, with a split 1 that no seed gives."""
    data.write_dataset(data.load("demo"), directory := tmp_path / "set")
    for part, rows in zip(data.PARTS, ("0 1 2", "3", "4 5"), strict=True):
        (directory / "1" / f"{part}.index").write_text(rows)
    return directory


def zip_directory(directory):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for file in directory.rglob("*.*"):
            archive.write(file, f"deep/er/{file.relative_to(directory)}")
    return buffer.getvalue()


def call_main(module, monkeypatch, capsys, *arguments):
    """Return what the module's `main` prints to stdout."""
    monkeypatch.setattr(sys, "argv", ["script", *map(str, arguments)])
    capsys.readouterr()
    module.main()
    return capsys.readouterr().out


def run_python(*arguments, cwd, **env):
    options = dict(cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=120)
    result = subprocess.run([sys.executable, *map(str, arguments)], **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
