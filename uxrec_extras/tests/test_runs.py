"""The output directory, resuming, data leakage, --score, and the command's errors."""

import functools
import json
import math
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import torch
from pytest import approx, raises

import data
import gpt2
import metrics
import train
import uxrec
from data import InputError
from test_uxrec import parametrize
from uxrec_extras.runs import rescore
from uxrec_extras.tests.helpers import make_run


def call_at_step(run, step, action):
    batches = run.iterate_batches

    def iterate_batches_with_action():
        for rows in batches():
            if run.history.step == step:
                action()
            yield rows

    run.iterate_batches = iterate_batches_with_action
    return run


def raise_interrupt():
    raise KeyboardInterrupt


def read_files(run):
    return {file.name: file.read_bytes() for file in run.iterdir() if file.is_file()}


def read_results(run):
    scores = gpt2.read_json(run / "metrics.json")
    log = [
        json.loads(line) | {"seconds": 0} for line in (run / "log.jsonl").read_text().splitlines()
    ]
    return scores | {"seconds": 0, "settings": 0}, log, (run / "predictions.jsonl").read_text()


@parametrize(
    "fault, step, save_every",
    [("ctrl-c", 1, 300), ("ctrl-c", 5, 300), ("full disk", 5, 0), ("last validation", 7, 0)],
)
def test_a_resumed_run_ends_as_an_uninterrupted_one(
    tiny_gpt2, tmp_path, monkeypatch, fault, step, save_every
):
    flags = dict(epochs=2, batch_size=320, dropout=0.1, save_every=save_every, resume=True)
    make_run(tiny_gpt2, tmp_path / "whole", **flags).fit_and_score()

    def raise_disk_full(contents, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    def inject_fault():
        if fault == "ctrl-c":
            raise KeyboardInterrupt
        if fault == "full disk":
            monkeypatch.setattr(torch, "save", raise_disk_full)
        else:
            monkeypatch.setattr(train.Run, "validate", lambda *_: open(tmp_path))  # an OSError

    with raises(KeyboardInterrupt if fault == "ctrl-c" else OSError):
        call_at_step(
            make_run(tiny_gpt2, tmp_path / "broken", **flags), step, inject_fault
        ).fit_and_score()
    monkeypatch.undo()
    if step > 4:  # an epoch was saved
        with raises(ValueError, match="lr .* -> 0.1"):
            make_run(tiny_gpt2, tmp_path / "broken", **flags | {"lr": 0.1}).fit_and_score()
        with raises(ValueError, match="changed: data"):
            make_run(tiny_gpt2, tmp_path / "broken", **flags | {"split": 2}).fit_and_score()
    make_run(tiny_gpt2, tmp_path / "broken", **flags).fit_and_score()
    assert read_results(tmp_path / "broken") == read_results(tmp_path / "whole")


def test_short_epochs_write_no_checkpoint_and_resuming_restores_the_log_and_the_best_model(
    tiny_gpt2, tmp_path
):
    flags = dict(recipe="paper", epochs=5, batch_size=640, resume=True)
    with raises(KeyboardInterrupt):
        call_at_step(make_run(tiny_gpt2, tmp_path, **flags), 7, raise_interrupt).fit_and_score()
    checkpoint = uxrec.read_contents(tmp_path / "resume.pt")
    assert (
        checkpoint["progress"][0] == 2 and len(read_files(tmp_path)["log.jsonl"].splitlines()) == 3
    )
    (tmp_path / "log.jsonl").unlink()  # as after a kill that followed resume.pt
    make_run(tiny_gpt2, tmp_path, **flags).set_up()
    assert len(read_files(tmp_path)["log.jsonl"].splitlines()) == 1
    torch.testing.assert_close(uxrec.read_model(tmp_path)[0].state_dict(), checkpoint["state"])


def test_a_run_resumed_after_its_best_epoch_scores_that_epoch(tiny_gpt2, tmp_path):
    flags = dict(recipe="paper", epochs=3, keep_epoch=1, batch_size=640, resume=True, save_every=0)
    make_run(tiny_gpt2, tmp_path / "whole", **flags).fit_and_score()
    with raises(KeyboardInterrupt):
        call_at_step(make_run(tiny_gpt2, tmp_path / "run", **flags), 5, raise_interrupt).fit()
    (tmp_path / "run/model.pt").unlink()
    make_run(tiny_gpt2, tmp_path / "run", **flags).fit_and_score()
    assert read_results(tmp_path / "run") == read_results(tmp_path / "whole")


def test_temperature_samples_in_score_and_in_answers_and_a_seed_repeats_it(default_run):
    greedy, first, repeated, other = (
        rescore.score_path(default_run, temperature=temperature, seed=seed)
        for temperature, seed in [(0, 1), (1.5, 1), (1.5, 1), (1.5, 2)]
    )
    assert (
        first == repeated
        and first["bleu1"] != other["bleu1"]
        and first["usr"] > greedy["usr"] + 0.2
    )
    model, pairs = uxrec.load(default_run), [("guest0", "hotel0")] * 20
    first, repeated, other = (
        [answer.text for answer in model.explain_pairs(pairs, generate=True, temperature=1, seed=s)]
        for s in (1, 1, 2)
    )
    assert first == repeated != other and len(set(first)) > 5
    with raises(ValueError, match="only to generated"):
        model.explain("guest0", "hotel0", temperature=1)
    with raises(SystemExit, match="^error: --temperature must be"):
        train.main(["--score", str(default_run), "--temperature", "-1"])


def test_a_setting_that_only_the_checkpoint_has_refuses_a_resume(tiny_gpt2, tmp_path):
    run = make_run(tiny_gpt2, tmp_path, resume=True, save_every=0)
    run.resume_key["removed"] = None
    with raises(KeyboardInterrupt):
        call_at_step(run, 3, raise_interrupt).fit_and_score()
    before = read_files(tmp_path)
    with raises(InputError, match="changed: removed"):
        make_run(tiny_gpt2, tmp_path, resume=True).fit_and_score()
    assert read_files(tmp_path) == before


def test_a_finished_run_is_kept_unless_overwriting_is_asked_for(tiny_gpt2, default_run, tmp_path):
    shutil.copytree(default_run, out := tmp_path / "run")
    with raises(OSError, match="--overwrite"):
        make_run(tiny_gpt2, out)
    with raises(ValueError, match="changed"):
        make_run(tiny_gpt2, out, resume=True).fit_and_score()
    with raises(OSError, match="does not exist"):
        make_run(tiny_gpt2, out, overwrite=True, data="missing")
    assert read_results(out) == read_results(default_run)
    assert make_run(tiny_gpt2, out, overwrite=True, max_steps=1).fit_and_score()["epochs"] == 1
    with raises(OSError, match="cannot write"):
        make_run(tiny_gpt2, out / "model.pt" / "below")


def test_an_old_run_is_unchanged_until_its_replacement_has_finished(
    tiny_gpt2, default_run, tmp_path
):
    shutil.copytree(default_run, out := tmp_path / "run")
    with raises(InputError, match="not finite"):
        make_run(tiny_gpt2, out, overwrite=True, lr=1e18).fit_and_score()
    flags = dict(epochs=2, batch_size=320)
    with raises(KeyboardInterrupt):
        call_at_step(
            make_run(tiny_gpt2, out, overwrite=True, **flags), 6, raise_interrupt
        ).fit_and_score()
    assert read_files(out) == read_files(default_run)
    make_run(tiny_gpt2, out, resume=True, **flags).fit_and_score()
    make_run(tiny_gpt2, tmp_path / "whole", **flags).fit_and_score()
    assert read_results(out) == read_results(tmp_path / "whole")
    assert {file.name for file in out.iterdir()} == set(train.RUN_FILES) - {"resume.pt"}


def test_a_replacement_that_was_stopped_while_being_committed_is_committed_on_resume(
    tiny_gpt2, default_run, tmp_path, monkeypatch
):
    shutil.copytree(default_run, out := tmp_path / "run")
    replace = Path.replace

    def replace_or_raise(path, target):
        return raise_interrupt() if target == out / "model.pt" else replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_or_raise)
    with raises(KeyboardInterrupt):
        make_run(tiny_gpt2, out, overwrite=True, max_steps=1).fit_and_score()
    monkeypatch.undo()
    assert not (out / "metrics.json").exists()  # so that a mixture is never taken for a run
    assert make_run(tiny_gpt2, out, resume=True, max_steps=1).fit_and_score()["epochs"] == 1
    assert read_files(out)["model.pt"] != read_files(default_run)["model.pt"]


def test_two_runs_never_share_a_directory(tiny_gpt2, tmp_path):
    first, second = (make_run(tiny_gpt2, tmp_path, seed=seed, max_steps=2) for seed in (0, 1))
    errors = []
    call_at_step(first, 1, lambda: errors.append(raises(OSError, second.fit_and_score)))
    first.fit_and_score()
    assert len(errors) == 1 and errors[0].match("another run")
    with raises(OSError, match="already has"):
        second.fit_and_score()


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_best_model(tiny_gpt2, tmp_path):
    run = make_run(tiny_gpt2, tmp_path, batch_size=640, epochs=2)
    with raises(ValueError, match="not finite"):
        call_at_step(run, 3, lambda: run.model.lm.ln_f.bias.data.fill_(math.nan)).fit_and_score()
    assert uxrec.load(tmp_path).model.lm.ln_f.bias.isfinite().all()


def test_copying_another_file_over_a_loaded_model_changes_nothing(default_run, tmp_path):
    model = uxrec.load(file := Path(shutil.copy(default_run / "model.pt", tmp_path)))
    before = model.explain("guest0", "hotel1")
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert model.explain("guest0", "hotel1") == before


def test_format_5_is_as_documented(default_run):
    """If this fails, raise uxrec.FORMAT, and migrate format 5."""
    saved = torch.load(default_run / "model.pt")
    about = json.loads(saved["about"])
    assert saved["uxrec_format"] == 5 and " ".join(saved) == "uxrec_format about state extras"
    assert " ".join(about) == "config weighting catalog tokens vocabulary"
    catalog = "users items guests reviewed reviews lowest highest liked shift scale cold_users"
    assert " ".join(about["catalog"]) == catalog
    assert " ".join(json.loads(saved["extras"]["profile"])) == "mentions liked blend intervals"
    others = [key for key in saved["state"] if not key.startswith("lm.")]
    assert others == ["dot_scale", "weighting.lambdas", "users.weight", "items.weight"]


def test_a_truncated_invalid_or_newer_checkpoint_is_named(default_run, tmp_path):
    checkpoint_bytes, file = (default_run / "model.pt").read_bytes(), tmp_path / "model.pt"
    for saved, cause in [
        (checkpoint_bytes[: len(checkpoint_bytes) // 2], "truncated"),
        ({"weight": torch.ones(1)}, "not a uxrec"),
        ({"uxrec_format": 3}, "not a uxrec"),
        ({"uxrec_format": 1}, "no release"),
        ({"uxrec_format": 4}, "not a uxrec"),
        ({"uxrec_format": 6}, "format 6: upgrade"),
    ]:
        file.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, file)
        with raises(OSError, match=f"model.pt.*{cause}"):
            uxrec.load(tmp_path)


class MkdirOnUnpickle:
    """Creates a directory if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_or_checkpoint_runs_code(tmp_path):
    (tmp_path / "reviews.pickle").write_bytes(pickle.dumps([MkdirOnUnpickle(tmp_path / "ran")]))
    torch.save(
        {"uxrec_format": 1, "about": MkdirOnUnpickle(tmp_path / "ran")}, tmp_path / "model.pt"
    )
    with raises(ValueError, match="reviews.pickle.*mkdir"):
        data.load(str(tmp_path))
    with raises(OSError, match="model.pt"):
        uxrec.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@parametrize("recipe", ["paper", "default"])
def test_nothing_of_a_test_record_reaches_its_prediction(tiny_gpt2, tmp_path, monkeypatch, recipe):
    flags = dict(recipe=recipe, lr=1e-2, epochs=2)
    (first := make_run(tiny_gpt2, tmp_path / "a", **flags)).fit_and_score()
    records, secret = data.demo(), dict(feature="sauna", sentence="the sauna was wonderful")
    for n, row in enumerate(first.parts["test"]):
        records[row] = records[row]._replace(rating=(-50, 50)[n % 2], **secret)
    monkeypatch.setattr(data, "demo", lambda: records)
    make_run(tiny_gpt2, tmp_path / "b", **flags).fit_and_score()
    before, after = (torch.load(tmp_path / name / "model.pt") for name in "ab")
    assert all(before.pop(key) == after.pop(key) for key in ("about", "extras"))
    torch.testing.assert_close(before, after, rtol=0, atol=0)
    ground_truth = dict.fromkeys(["true_rating", "reference", "feature"])
    before, after = (
        [json.loads(line) | ground_truth for line in read_results(tmp_path / name)[2].splitlines()]
        for name in "ab"
    )
    assert before == after


@parametrize("recipe", ["paper", "default"])
def test_ids_without_a_training_record_are_counted_and_get_the_mean_vector(
    tiny_gpt2, layout_directory, tmp_path, recipe
):
    dataset = data.load("demo")
    is_cold = (dataset.users == 7) | (dataset.items == 3)
    parts = np.flatnonzero(~is_cold)[50:], np.flatnonzero(~is_cold)[:40], np.flatnonzero(is_cold)
    for part, rows in zip(data.PARTS, parts, strict=True):
        (layout_directory / f"1/{part}.index").write_text(" ".join(map(str, rows)))
    flags = dict(data=str(layout_directory), recipe=recipe, max_steps=2)
    scores = make_run(tiny_gpt2, tmp_path / "run", **flags).fit_and_score()
    assert f"no training record: {is_cold.sum()}" in "".join(metrics.format_table(scores))
    recommender = uxrec.load(tmp_path / "run")
    cold, new = recommender.explain_pairs([("guest7", "hotel0"), ("nobody", "hotel0")])
    assert cold.new_user and (cold.rating, cold.low, cold.text) == (new.rating, new.low, new.text)
    items = recommender.model.items.weight
    assert torch.allclose(items[3], items[-1], atol=1e-6)


def test_no_validation_sentence_can_be_quoted(tiny_gpt2, tmp_path, monkeypatch):
    records = data.demo()
    for row in data.load("demo").split(1)["validation"]:
        records[row] = records[row]._replace(feature="sauna", sentence="the sauna was wonderful")
    monkeypatch.setattr(data, "demo", lambda: records)
    make_run(tiny_gpt2, tmp_path, max_steps=1).fit_and_score()
    assert b"sauna" not in (tmp_path / "model.pt").read_bytes()


@parametrize("scale", [0, 1000])
def test_constant_ratings_and_any_scale_work(tiny_gpt2, tmp_path, monkeypatch, default_run, scale):
    records = [record._replace(rating=record.rating * scale + 0.1) for record in data.demo()]
    monkeypatch.setattr(data, "demo", lambda: records)
    baseline_rmse = gpt2.read_json(default_run / "metrics.json")["rmse"]
    assert make_run(tiny_gpt2, tmp_path, max_steps=5).fit_and_score()["rmse"] == approx(
        scale * baseline_rmse, rel=0.1
    )
    assert uxrec.load(tmp_path).catalog.scale == approx(scale or 1, rel=0.1)


@parametrize("recipe", ["paper", "default"])
def test_a_run_is_scored_again_and_left_as_it_was(tiny_gpt2, tmp_path, capsys, recipe):
    run, repeated = tmp_path / "run", tmp_path / "again"
    scores = make_run(tiny_gpt2, run, recipe=recipe, max_steps=3, precision="fp32").fit_and_score()
    before = read_files(run)
    assert ("reasons" in scores) == (recipe == "default")
    train.main(["--score", str(run), "--precision", "fp32", "--device", "cpu"])
    assert capsys.readouterr().out.splitlines() == metrics.format_table(scores)
    train.main(["--score", str(run), "--part", "validation", "--out", str(repeated)])
    assert "160 validation pairs" in capsys.readouterr().out
    assert read_files(repeated)["predictions.jsonl"] != before["predictions.jsonl"]
    for flags, cause in [(["--out", str(run)], "already has"), (["--lr", "1"], "omit --lr")]:
        with raises(SystemExit, match=cause):
            train.main(["--score", str(run), *flags])
    assert read_files(run) == before


def test_another_systems_predictions_get_all_columns_and_controls(default_run, tmp_path, capsys):
    actual_value = gpt2.read_json(default_run / "metrics.json")
    lines = [json.loads(line) for line in read_results(default_run)[2].splitlines()][::-1]
    rows = [f"{p['item']};{p['user']};{p['generated']};{p['rating']}" for p in lines]
    flags = ["--score", str(file := tmp_path / "p.csv"), "--data", "demo"]
    flags += ["--model", actual_value["settings"]["model"]]
    file.write_text("\n".join(["Item;User;Explanation;Rating", *rows]))
    train.main([*flags, "--out", str(tmp_path / "out")])
    reference = gpt2.read_json(tmp_path / "out/metrics.json")
    assert all(
        reference[k] == actual_value[k] for k in [*metrics.TABLE_III, "fmr", "copied", "rmse"]
    )
    assert reference["controls"] | {"popularity": 0} == actual_value["controls"] | {"popularity": 0}
    file.write_text("\n".join(["item;user;text", *(row.rpartition(";")[0] for row in rows)]))
    capsys.readouterr()
    train.main(flags)
    assert "shuffled" in (output := capsys.readouterr().out) and "rmse" not in output
    with raises(SystemExit, match="lacks a text for 1.. of the 160 test pairs of split 2"):
        train.main([*flags, "--split", "2"])


def test_a_predictions_file_never_has_its_true_columns_scored(tiny_gpt2, tmp_path):
    dataset, file = data.load("demo"), tmp_path / "p.csv"
    records = [dataset.records[row] for row in dataset.split(1)["test"]]
    rows = [f"{r.user},{r.item},{r.rating},Well: {r.sentence}.,<s>The pool.</s>,3" for r in records]
    file.write_text("\n".join(["user,item,rating,review,output,estimate", *rows]))
    score = functools.partial(rescore.score_path, file, data="demo", model=tiny_gpt2)
    with raises(InputError, match="'review' and 'rating'.*--prediction-columns text=NAME,rating="):
        score()
    with raises(InputError, match="use --prediction-columns text=output"):
        score(columns="text=output")
    scores = score(prediction_columns="text=output,rating=estimate")
    assert scores["rmse"] == approx(metrics.rmse([r.rating for r in records], [3] * 160))
    assert scores["length"] == 3 and "warning: 100% of outputs" in "".join(
        metrics.format_table(scores)
    )


def test_a_run_is_scored_again_in_its_own_precision(tiny_gpt2, tmp_path):
    for precision in "bf16", "fp32":
        run = make_run(tiny_gpt2, tmp_path / precision, max_steps=1, precision=precision)
        assert run.fit_and_score()["ppl"] == rescore.score_path(run.directory, device="cpu")["ppl"]


def test_on_windows_a_file_is_replaced_once_its_reader_closes_it(tmp_path, monkeypatch):
    replace, errors = Path.replace, [PermissionError(13, "in use")] * 2

    def replace_unless_open(source, target):
        if errors:
            raise errors.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    monkeypatch.setattr(train.sys, "platform", "win32")
    monkeypatch.setattr(train.time, "sleep", lambda _: None)
    train.write_lines(tmp_path / "log.jsonl", ["a"])
    assert (tmp_path / "log.jsonl").read_text() == "a\n"


def test_a_file_that_may_not_be_read_is_not_said_to_be_missing(default_run, monkeypatch):
    stat = Path.stat

    def stat_or_raise(path, **options):
        if default_run in path.parents:
            raise PermissionError(13, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", stat_or_raise)
    for call in (data.load, gpt2.load_config, lambda path: train.read_scores(Path(path))):
        with raises(PermissionError):
            call(str(default_run / "below"))


@parametrize(
    "flags",
    ["--batch-size 0", "--lr nan", "--rating-weight 0", "--device tpu", "--model no", "--data no"],
)
def test_a_bad_setting_gets_one_line(tiny_gpt2, tmp_path, flags):
    with raises(SystemExit, match="^error: [^\n]*$"):
        train.main(["--model", tiny_gpt2, "--out", str(tmp_path), *flags.split()])


@parametrize("recipe", ["paper", "default"])
def test_users_text_stays_text(tiny_gpt2, tmp_path, monkeypatch, capsys, recipe):
    special_text = "<|endoftext|>😀\n\x1b[2J\u2028x"
    records = [
        r._replace(sentence=special_text[n % 2 * 13 :], user=special_text + r.user)
        for n, r in enumerate(data.demo())
    ]
    monkeypatch.setattr(data, "demo", lambda: records)
    train.main(
        ["--model", tiny_gpt2, "--out", str(tmp_path), "--max-steps", "2", "--recipe", recipe]
    )
    output = "".join(capsys.readouterr()) + str(
        uxrec.load(tmp_path).recommend(records[0].user, 1)[0]
    )
    assert "\x1b" not in output and "\\x1b[2J" in output
    assert (tmp_path / "generated.txt").read_text("utf-8").replace("\n", "").isprintable()
    references, _ = metrics.read_generated(tmp_path / "generated.txt")
    assert len(references) == 160 and "<|endoftext|>😀" in {words[0] for words in references}
