"""The baselines, the comparison and the benchmark's peer: `pytest experiments`."""

import functools
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import baselines
import compare
import data
import dense
import gpt2
import judge
import metrics
import provenance
import report
import significance
import systems
import train
import uxrec
from test_uxrec import DEVICES, make_random_batch, make_small_model, tiny_gpt2  # noqa: F401 (a fixture)
from uxrec_extras.tests.helpers import make_run

QUICK_SETTINGS = {  # narrower and faster than published, so that each takes seconds
    "att2seq": dict(width=64, lr=1e-2, batch_size=32, epochs=16),
    "nrt": dict(width=64, lr=3e-3, batch_size=32, epochs=18, patience=18),
    "peter": dict(width=32, batch_size=32, epochs=12),
}


def make_baseline_run(name, model, out, width=32, **flags):
    system = systems.SYSTEMS[name]
    flags = system.defaults | dict(model=model, out=str(out), device="cpu") | flags
    return system.make_run(train.Settings(**flags | system.settings), width=width)


def run_compare(model, out, flags, *paths):
    """Return the summary and the Markdown that compare.py writes."""
    compare.main(["--model", model, "--out", str(out), "--device", "cpu", *flags.split(), *paths])
    return gpt2.read_json(out / "table3.json"), (out / "table3.md").read_text("utf-8")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", QUICK_SETTINGS)
def test_each_baseline_learns_the_synthetic_preferences(name, device, tiny_gpt2, tmp_path):
    run = make_baseline_run(name, tiny_gpt2, tmp_path, device=device, **QUICK_SETTINGS[name])
    scores = run.fit_and_score()
    assert scores["fmr"] > 0.9 and "hr10" not in scores
    assert scores["bleu4"] > scores["controls"]["constant sentence"]["bleu4"] + 10
    if run.settings.rating_weight:
        assert scores["rmse"] < scores["controls"]["mean rating"]["rmse"]


def test_the_baselines_have_their_published_initialisation(tiny_gpt2, tmp_path):
    models = {}
    for name in QUICK_SETTINGS:
        (run := make_baseline_run(name, tiny_gpt2, tmp_path, width=400)).set_up()
        models[name] = run.model
    nrt, peter, att2seq = models["nrt"], models["peter"], models["att2seq"]
    modules = *nrt.rating_head.modules(), nrt.encoder, nrt.head, *peter.rating_head, peter.head
    for layer in [module for module in modules if isinstance(module, torch.nn.Linear)]:
        assert 0.09 < layer.weight.abs().max() <= 0.1 and not layer.bias.any()
    assert all(0.07 < table.weight.abs().max() <= 0.08 for table in (att2seq.words, att2seq.head))


def test_a_recurrent_layer_runs_in_fp32_under_autocast():
    gru, x, state = torch.nn.GRU(4, 4, batch_first=True), torch.randn(2, 3, 4), torch.randn(2, 4)
    with gpt2.autocast(x.device, "bf16"):
        actual = baselines.run_recurrent(gru, x, state)
    assert torch.equal(actual, gru(x, state[None])[0])


def test_peters_user_attends_to_the_item_and_no_position_to_a_later_word(tiny_gpt2, tmp_path):
    (run := make_baseline_run("peter", tiny_gpt2, tmp_path)).set_up()
    model = run.model.eval()
    users, items = torch.tensor([0, 0, 0]), torch.tensor([0, 0, 1])
    states = model.encode(users, items, torch.tensor([[0, 2, 3], [0, 2, 4], [0, 2, 3]]))
    assert torch.allclose(states[0, :4], states[1, :4], atol=1e-6)
    assert torch.allclose(states[:, :2], model.encode(users, items), atol=1e-5)
    assert not torch.allclose(states[0, 0], states[2, 0], atol=1e-3)


def test_peter_lowers_its_rate_at_each_unimproved_epoch_and_stops_at_the_fifth(tiny_gpt2, tmp_path):
    (run := make_baseline_run("peter", tiny_gpt2, tmp_path)).set_up()
    for epoch, loss in enumerate([9, 10, 8, 10, 7, 10, 6, 10, 5, 10], 1):
        assert not run.should_stop()
        run.history.epochs.append({"epoch": epoch, "step": epoch, "loss": loss})
    assert run.should_stop() and run.get_lr_scale() == 0.25**5


def test_sequential_pepler_first_trains_the_ids_and_the_token_embeddings(tiny_gpt2, tmp_path):
    flags = "--data demo --systems pepler --splits 1 --epochs 2 --prompt-epochs 1 --batch-size 640"
    summary, _ = run_compare(tiny_gpt2, tmp_path, flags)
    (scores,) = summary["runs"]["demo"]["pepler"]
    assert scores["epochs"] == 2 and not {"rmse", "hr10"} & scores.keys()
    assert gpt2.read_json(tmp_path / "demo/pepler-prompts-1/metrics.json")["epochs"] == 1
    before = gpt2.GPT2.from_pretrained(tiny_gpt2).state_dict()
    after = uxrec.read_model(tmp_path / "demo/pepler-prompts-1")[0].lm.state_dict()
    assert [key for key in before if not before[key].equal(after[key])] == ["wte.weight"]


def test_two_stage_and_its_control_start_from_pepler_mf_and_keep_one_epoch(tiny_gpt2, tmp_path):
    flags = "--data demo --systems two-stage two-stage-control --splits 1 --batch-size 640"
    summary, _ = run_compare(tiny_gpt2, tmp_path, f"{flags} --epochs 3")
    (two_stage,), (control,) = summary["runs"]["demo"].values()
    assert two_stage["settings"]["init_from"] == control["settings"]["init_from"] == "pepler-mf-1"
    assert control["settings"]["keep_epoch"] == control["best_epoch"] == two_stage["best_epoch"]
    first, second, fixed = (
        [json.loads(line) for line in metrics.read_lines(tmp_path / f"demo/{name}-1/log.jsonl")]
        for name in ("pepler-mf", "two-stage", "two-stage-control")
    )
    assert max(second[0]["train_text"], fixed[0]["train_text"]) < first[-1]["train_text"]
    assert fixed[0]["weight_rating"] == approx(0.01) and second[0]["weight_rating"] > 0.4
    assert list(summary["bootstrap"]) == ["two-stage-control less two-stage"]


@pytest.mark.parametrize("system_count", range(3, 9))
def test_friedman_gives_scipys_values_with_and_without_ties(system_count):
    stats, rng = pytest.importorskip("scipy.stats"), np.random.default_rng(system_count)
    for scores in (rng.random((7, system_count)), rng.integers(3, size=(7, system_count))):
        assert significance.run_friedman_test(scores) == approx(
            tuple(stats.friedmanchisquare(*scores.T))
        )


def test_compare_writes_the_table_and_skips_finished_runs(tiny_gpt2, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(data.TABLE_II, "tripadvisor", ("TripAdvisor", 1600, 80, 36))
    flags = "--data demo --systems pepler-mf sampled paper default --splits 1 2 --max-steps 2"
    summary, table = run_compare(tiny_gpt2, tmp_path, flags := f"{flags} --no-decay --lr 0.002")
    runs = [gpt2.read_json(tmp_path / f"demo/paper-{split}/metrics.json") for split in (1, 2)]
    (a, b), rows = (run["rmse"] for run in runs), summary["tables"]["demo"]
    assert rows["paper"]["rmse"] == approx([(a + b) / 2, abs(a - b) / 2**0.5])
    assert runs[0]["settings"]["lr"] == 0.002 and rows["sampled"]["usr"] > rows["paper"]["usr"]
    assert re.match(r"Model: tiny\w*\. Flags: .*--max-steps 2 --no-decay --lr 0.002", table)
    assert "| paper, published | 1.92 |" in table and "| pepler-mf, published | 2.89 |" in table
    assert all(f"{system}, shuffled" in rows for system in summary["runs"]["demo"])
    assert "hr10" in rows["default"] and "hr10" not in rows["pepler-mf"]
    difference, low, high = summary["bootstrap"]["paper less default"]["rmse"]
    default = gpt2.read_json(tmp_path / "demo/default-1/metrics.json")
    assert low < difference == approx(a - default["rmse"]) and difference < high
    monkeypatch.setattr(train.Run, "fit", None)
    monkeypatch.setattr(compare.rescore, "score_path", None)
    assert run_compare(tiny_gpt2, tmp_path, flags)[1] == table
    shutil.rmtree(tmp_path / "demo")  # the record alone rebuilds the table, and has no review text
    capsys.readouterr()
    report.main([str(tmp_path / "table3-record")])
    assert capsys.readouterr().out == table
    record = "".join(file.read_text() for file in (tmp_path / "table3-record").rglob("*.json*"))
    assert " trip" not in record and "samples" not in record and str(tmp_path) not in record


def test_friedmans_blocks_are_data_sets_and_seeds_give_a_deviation(tiny_gpt2, tmp_path):
    data.write_dataset(data.load("demo"), copy := tmp_path / "copy")
    flags = "--systems eq10 eq9 fixed-1 --splits 1 --seeds 0 1 --max-steps 1 --data demo"
    summary, _ = run_compare(tiny_gpt2, tmp_path / "out", flags, str(copy))
    a, b = (run["ppl"] for run in summary["runs"]["demo"]["eq9"])
    assert a != b and summary["tables"]["demo"]["eq9"]["ppl"][1] == approx(abs(a - b) / 2**0.5)
    assert summary["blocks"] == 2 and summary["friedman"] and not summary["bootstrap"]


def test_prediction_files_join_the_table_with_or_without_sentences(tiny_gpt2, tmp_path):
    dataset, errors = data.load("demo"), []
    for split in 1, 2:
        records = [dataset.records[row] for row in dataset.split(split)["test"]]
        errors.append(metrics.rmse([record.rating for record in records], [3] * len(records)))
        rows = [f"{record.user},{record.item},3" for record in records]
        train.write_lines(tmp_path / f"ratings{split}.csv", ["user,item,rating", *rows])
        train.write_lines(tmp_path / f"texts{split}.csv", ["user,item,text", *rows])
    files = (f"{name}={tmp_path / name}{{split}}.csv" for name in ("ratings", "texts"))
    flags = "--data demo --systems paper --splits 1 2 --max-steps 1 --predictions"
    summary, _ = run_compare(tiny_gpt2, tmp_path / "out", flags, *files)
    rows, differences = summary["tables"]["demo"], summary["bootstrap"]
    assert rows["ratings"] == {"rmse": approx([np.mean(errors), np.std(errors, ddof=1)])}
    assert rows["texts"]["bleu1"] == [0, 0] and "rmse" not in rows["texts"]
    assert "texts, shuffled" in rows and list(differences["ratings less paper"]) == ["rmse"]


def test_a_weighting_flag_changes_only_the_systems_that_it_does_not_define(tiny_gpt2, tmp_path):
    flags = (
        "--data demo --systems paper eq10 pepler-mf --splits 1 --max-steps 1 --weighting kendall"
    )
    runs = run_compare(tiny_gpt2, tmp_path, flags)[0]["runs"]["demo"].values()
    assert [run["settings"]["weighting"] for (run,) in runs] == ["kendall", "uncertainty", "fixed"]


def test_compare_gives_advice_when_out_of_memory(tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(train.Run, "fit", lambda run: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="out of memory: lower --batch-size"):
        run_compare(tiny_gpt2, tmp_path, "--data demo --systems paper")


def test_a_pair_that_counts_twice_scores_as_two_copies_of_it():
    references, outputs = [[*"abcd"], [*"abce"], [*"xy"]], [[*"abcd"], [*"ab"], [*"yz"]]
    pairs = metrics.SentencePairs(references, outputs)
    pairs.weights = np.array([1, 2, 0])
    copies = metrics.SentencePairs(*([s[n] for n in (0, 1, 1)] for s in (references, outputs)))
    assert [pairs.bleu(4), *pairs.rouge(2)] == approx([copies.bleu(4), *copies.rouge(2)])


def test_only_an_edit_to_code_that_a_run_used_makes_it_stale(tiny_gpt2, tmp_path, monkeypatch):
    flags = "--data demo --systems paper --splits 1 --max-steps 1"
    run_compare(tiny_gpt2, tmp_path, flags)
    read_bytes = Path.read_bytes

    def edit_source(file, old, new):
        assert old.encode() in read_bytes(provenance.ROOT / file)

        def read_edited(path):
            is_edited = path == provenance.ROOT / file
            return read_bytes(path).replace(old.encode(), new.encode(), is_edited)

        monkeypatch.setattr(Path, "read_bytes", read_edited)
        monkeypatch.setattr(provenance, "index_definitions", functools.cache(index_definitions))

    index_definitions = provenance.index_definitions.__wrapped__
    for unused in [
        ("uxrec.py", "log_z = F.linear(", "log_z = 2 * F.linear("),  # in plain_nll
        ("uxrec.py", "Return λ², with a floor", "Another docstring"),
        ("data.py", "PAGE_TIMEOUT, FILE_TIMEOUT = 20", "PAGE_TIMEOUT, FILE_TIMEOUT = 30"),
    ]:
        edit_source(*unused)
        assert "| paper |" in run_compare(tiny_gpt2, tmp_path, flags)[1]
    override = "    def get_lr_scale(self):\n        return 2\n\n    def check_supported("
    for *used, name in [
        ("uxrec.py", "MAX_TOKENS = 20", "MAX_TOKENS = 19", "MAX_TOKENS"),
        ("uxrec_extras/runs/extended.py", "    def check_supported(", override, "get_lr_scale"),
        ("uxrec.py", "square.log1p()", "square.log()", "UncertaintyLoss.forward"),
    ]:
        edit_source(*used)
        with pytest.raises(SystemExit, match=f"{name} has changed.*--stale"):
            run_compare(tiny_gpt2, tmp_path, flags)
    assert (
        "| paper (older source) |" in run_compare(tiny_gpt2, tmp_path, f"{flags} --stale reuse")[1]
    )
    run_compare(tiny_gpt2, tmp_path, f"{flags} --stale retrain")
    assert "| paper |" in run_compare(tiny_gpt2, tmp_path, flags)[1]


class WordJudges:
    """A sentence entails any text whose words it has, and "rude" is negative."""

    def embed(self, texts):
        return np.array(
            [[word in text for word in ("pool", "staff", "bar")] for text in texts], float
        )

    def are_entailed(self, pairs):
        return np.array([set(claim.split()) <= set(source.split()) for source, claim in pairs])

    def are_negative(self, texts):
        return np.array(["rude" in text for text in texts])


def test_the_judge_counts_support_against_the_own_item_and_another():
    sentences = {"a": ["a", "b", "c", "the pool is warm"], "b": ["the bar is warm"]}
    reasons = [{"text": "pool is warm"}, {"text": "rude staff", "quoted": True}]
    lines = [
        {"item": "a", "rating": 5, "text": "pool is warm rude staff", "reasons": reasons},
        {"item": "b", "rating": 1, "text": "my pool"},
        {"item": "b", "rating": 2, "text": "is warm"},
    ]
    scores = judge.judge_predictions(WordJudges(), lines, sentences, sample=0)
    assert (scores["supported"], scores["supported_by_another_item"]) == (0.5, 0)
    assert (scores["quoted"], scores["negative_in_top_third"]) == (0.25, 0.5)
    assert scores["first_person"] == approx(1 / 3, abs=1e-3)


def test_the_judge_takes_a_runs_own_sentence_and_an_answers_text(tmp_path):
    pair = {"user": "u", "item": "i", "text": "quoted"}
    lines = [json.dumps(pair | {"generated": value}) for value in ("written", False)]
    train.write_lines(file := tmp_path / "p.jsonl", lines)
    assert [line["text"] for line in judge.read_predictions(file)] == ["written", "quoted"]


def test_the_benchmarks_peer_is_the_same_method():
    pytest.importorskip("transformers")
    from peer import Peer

    actual_value, batch = make_small_model().eval(), make_random_batch(0)
    peer = Peer(actual_value).eval()
    assert peer(batch).total.item() == approx(actual_value(batch).total.item(), rel=1e-5)
    pairs = batch.users, batch.items
    assert peer.generate(actual_value.prompt(*pairs)) == actual_value.generate(*pairs)


def test_plot_draws_a_run_and_names_a_directory_that_is_none(tiny_gpt2, tmp_path):
    pytest.importorskip("matplotlib")
    import plot

    make_run(tiny_gpt2, tmp_path / "run", max_steps=1).fit_and_score()
    plot.main([str(tmp_path / "run"), "--out", str(tmp_path / "curves.png")])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="log.jsonl"):
        plot.main([str(tmp_path)])


def test_plot_draws_a_second_stage_after_its_first_and_only_a_learned_lambda(tiny_gpt2, tmp_path):
    pytest.importorskip("matplotlib")
    import plot

    flags = dict(recipe="paper", epochs=2, batch_size=1280)
    make_run(tiny_gpt2, tmp_path / "a", weighting="fixed", **flags).fit_and_score()
    make_run(tiny_gpt2, tmp_path / "b", init_from=tmp_path / "a", **flags).fit_and_score()
    text, _, lambdas, *_ = plot.make_figure({n: plot.read_log(tmp_path / n) for n in "ab"}).axes
    assert [list(line.get_xdata()) for line in text.lines[::2]] == [[1, 2], [2, 3, 4]]
    assert {line.get_color() for line in lambdas.lines} == {"C1"}


def test_the_dense_core_is_every_record_of_the_commonest_users_and_items(tmp_path):
    all_records = data.load("demo").records
    users, items = (
        {id for id, _ in Counter(r[n] for r in all_records).most_common(25)} for n in (0, 1)
    )
    dense.main(["demo", "--size", "25", "--out", str(tmp_path)])
    core = [record[:3] for record in data.load(str(tmp_path)).records]
    assert core == [
        record[:3] for record in all_records if record.user in users and record.item in items
    ]
    assert 0 < len(core) < len(all_records) / 2
    with pytest.raises(SystemExit, match="not empty"):
        dense.main(["demo", "--out", str(tmp_path)])
