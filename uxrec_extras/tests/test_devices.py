"""Devices, precision and memory. What is run on a GPU, if there is one, is run on the CPU too."""

import functools
import json

import numpy as np
import pytest
import torch
from pytest import approx, raises

import gpt2
import train
import uxrec
from test_uxrec import DEVICES, ROOT, get_test_data, parametrize, require_real_weights, run_python
from uxrec_extras import devices
from uxrec_extras.runs import distributed, extended
from uxrec_extras.tests.helpers import make_run


@parametrize("recipe", ["paper", "default"])
def test_a_step_stays_on_its_device_and_reads_no_value(tiny_gpt2, tmp_path, monkeypatch, recipe):
    """Tensors on the meta device have no values, so whatever would wait for a GPU fails."""
    run = make_run(tiny_gpt2, tmp_path, recipe=recipe)
    run.set_up()
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *kind: False)  # it knows no "meta"
    batch = run.tokenized.batch(run.sampled_parts["train"][:8], run.checkpoint.vocabulary)
    batch = batch.to(torch.device("meta"))
    run.model.to("meta").train()(batch).total.backward()
    assert all(p.grad.is_meta for p in run.model.parameters() if p.requires_grad)


@parametrize("has_bf16, expected", [(True, "bf16"), (False, "fp32")])
def test_a_cpu_gets_bf16_only_if_it_has_the_instructions(has_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert gpt2.select_precision(torch.device("cpu")) == expected


@parametrize("capability, expected", [((7, 5), "fp32"), ((8, 0), "bf16")])
def test_older_gpus_and_mps_get_fp32(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert gpt2.select_precision(torch.device("cuda")) == expected
    assert gpt2.select_precision(torch.device("mps")) == "fp32"


@parametrize(
    "build, is_available, advice",
    [("13.0", False, "newer driver"), ("13.0", True, "V100.*0.3.0"), (None, False, "CUDA build")],
)
def test_a_gpu_that_cannot_be_used_stops_training_and_says_what_to_install(
    tiny_gpt2, default_run, tmp_path, monkeypatch, build, is_available, advice
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
    cuda_properties = dict(is_available=is_available, device_count=1, get_device_capability=(7, 0))
    for name, value in (
        cuda_properties | dict(get_device_name="V100", get_arch_list=["sm_75", "sm_90a"])
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    with raises(OSError, match=f"{advice}.*--device cpu"):
        make_run(tiny_gpt2, tmp_path, device="auto")
    assert make_run(tiny_gpt2, tmp_path, device="cpu").device.type == "cpu"
    assert uxrec.load(default_run).predictor.device.type == "cpu"  # inference does not need the GPU


def test_a_cpu_that_is_limited_to_avx2_gets_fp32_and_can_still_run_bf16(tiny_gpt2, tmp_path):
    script = f"""import train, uxrec
for precision in "auto", "bf16":
    flags = dict(model={tiny_gpt2!r}, max_steps=1, device="cpu", precision=precision, out=precision)
    scores = train.Run(train.Settings(recipe="paper", **flags)).fit_and_score()
    print(scores["resume_key"]["precision"])"""
    output = run_python("-c", script, cwd=tmp_path, PYTHONPATH=str(ROOT), ONEDNN_MAX_CPU_ISA="AVX2")
    assert output.split() == ["fp32", "bf16"]


def test_one_process_needs_no_distributed_support(tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "dist", None)
    monkeypatch.setattr(extended, "dist", None)
    assert make_run(tiny_gpt2, tmp_path, max_steps=1).fit_and_score()["epochs"] == 1


def test_more_ids_than_fit_in_memory_are_refused():
    with raises(OSError, match="do not fit"):
        devices.check_memory(torch.device("cpu"), 10**10, 768)


def test_a_cpu_that_runs_out_of_memory_gets_the_advice(tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(train.Run, "fit", lambda run: torch.empty(2**60, dtype=torch.uint8))
    with raises(SystemExit, match="out of memory: lower --batch-size"):
        train.main(["--model", tiny_gpt2, "--out", str(tmp_path)])


def test_decoding_needs_less_than_training_did_and_halves_a_batch_that_does_not_fit(default_run):
    with torch.device("meta"):
        xl = gpt2.GPT2(gpt2.Config(n_embd=1600, n_layer=48, n_head=25))
    checkpoint = uxrec.Checkpoint(xl.config, "", None, None)
    cache = uxrec.Predictor(xl, checkpoint, "fp32").batch_size * 2 * 48 * 22 * 1600
    assert 10**9 < cache < 2 * sum(p.numel() for p in xl.parameters())
    model, pairs = uxrec.load(default_run), [("guest0", f"hotel{n}") for n in range(30)]
    expected, generate = model.explain_pairs(pairs, generate=True), model.model.generate

    def generate_or_raise_oom(users, *rest, **options):
        if len(users) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return generate(users, *rest, **options)

    model.model.generate = generate_or_raise_oom
    assert [a.text for a in model.explain_pairs(pairs, generate=True)] == [a.text for a in expected]


@parametrize("device", DEVICES)
@parametrize("recipe", ["paper", "default"])
def test_each_device_and_precision_trains_as_the_cpu_does_in_fp32(
    tiny_gpt2, tmp_path, recipe, device
):
    def train_and_read_last_epoch(name, **options):
        flags = dict(recipe=recipe, dropout=0.0, batch_size=640, epochs=3, lr=1e-2)
        make_run(tiny_gpt2, tmp_path / name, **flags | options).fit_and_score()
        return json.loads((tmp_path / name / "log.jsonl").read_text().splitlines()[-1])

    expected = train_and_read_last_epoch("plain", precision="fp32")
    assert expected["text"] < 0.8 * train_and_read_last_epoch("untrained", lr=0.0)["text"]
    for precision, tolerance in ("fp32", 1e-3), ("bf16", 3e-2):
        actual = train_and_read_last_epoch(precision, device=device, precision=precision)
        assert all(actual[k] == approx(expected[k], rel=tolerance) for k in ("text", "rating"))


@parametrize("device", DEVICES)
def test_a_step_never_synchronises_with_the_device(tiny_gpt2, tmp_path, device):
    run = make_run(tiny_gpt2, tmp_path, device=device, max_steps=2, batch_size=16)
    run.set_up()
    run.validate = lambda: next(iter(()))  # leave the loop after its steps
    set_sync_debug_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    set_sync_debug_mode("error")
    try:
        with raises(StopIteration):
            run.fit()
    finally:
        set_sync_debug_mode("default")
    assert run.history.sums[-1] == 32


@parametrize(
    "batch_size, recipe", [(425, "default"), (1279, "paper")]
)  # last batches of 5 and of 1
def test_two_processes_give_the_loss_and_update_of_one(tiny_gpt2, tmp_path, batch_size, recipe):
    flags = dict(batch_size=batch_size, epochs=1, lr=1e-3, precision="fp32", model=tiny_gpt2)
    flags |= dict(recipe=recipe, dropout=0.0)
    make_run(tiny_gpt2, tmp_path / "one", **flags).fit_and_score()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d".split()
    local = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1".split()
    output = run_python(
        *launcher, *local, ROOT / "train.py", *flags, "--device=cpu", "--out=two", cwd=tmp_path
    )
    assert output.count("test pairs") == 1
    single, parallel = (gpt2.read_json(tmp_path / name / "log.jsonl") for name in ("one", "two"))
    for key in ("train_text", "train_rating", "text", "rating", "item_bits"):
        assert parallel[key] == approx(single[key], rel=1e-5, abs=1e-5)
    single, parallel = (
        torch.load(tmp_path / name / "model.pt")["state"] for name in ("one", "two")
    )
    # Adam magnifies rounding where the true gradient is 0, so a few numbers may differ.
    is_mismatch = torch.cat(
        [~single[key].isclose(parallel[key], 0, 2e-5).flatten() for key in single]
    )
    assert is_mismatch.float().mean() < 0.005


def test_with_real_weights_bf16_makes_the_choices_and_perplexity_of_fp32(tmp_path, monkeypatch):
    if gpt2.select_precision(torch.device("cpu")) != "bf16":
        pytest.skip("this CPU has no bf16 instructions, and would take too long")
    require_real_weights("gpt2", monkeypatch)
    options = dict(recipe="paper", lr=2e-4, max_steps=8, batch_size=32)
    run = make_run("gpt2", tmp_path, data=str(get_test_data("hotels")), **options)
    run.set_up()
    run.fit()
    rows, lm = run.parts["validation"][:128], run.model.eval().lm
    choices, nll, ppl = {"bf16": [], "fp32": []}, lm.nll, {}

    def record_nll(hidden, targets, _):
        choices[run.precision] += lm.scorer(len(hidden))(hidden).max(1).indices.tolist()
        return nll(hidden, targets)

    lm.nll = record_nll
    for precision in choices:
        run.precision = precision
        ppl[precision] = run.tokenized.evaluate(run.make_predictor(), rows, 0)["ppl"]
    agreement = np.equal(*choices.values()).mean()
    print(f"agreement {agreement:.4f}, perplexity {ppl}")
    assert agreement >= 0.98 and ppl["bf16"] == approx(ppl["fp32"], rel=0.01)


def test_a_loaded_model_in_bf16_writes_what_it_does_in_fp32(default_run):
    pairs = [(f"guest{n}", f"hotel{n % 36}") for n in range(50)]
    models = [uxrec.load(default_run, "cpu", precision) for precision in ("bf16", "fp32")]
    # Decoding is finest near GPT-2's best logit, and this model's is only about 4. Scaling its
    # logits up to there changes none of fp32's choices.
    for model in models:
        for parameter in model.model.lm.ln_f.parameters():
            parameter *= gpt2.TOP_LOGIT / 4
    low, high = (model.explain_pairs(pairs, generate=True) for model in models)
    assert sum(a.text == b.text for a, b in zip(low, high, strict=True)) >= 48


@parametrize("recipe", ["paper", "default"])
def test_the_compiled_step_is_one_graph_for_all_shapes_and_gives_the_eager_loss(
    tiny_gpt2, tmp_path, monkeypatch, recipe
):
    """`fullgraph` raises on a graph break. The backend skips code generation, which is slow."""
    compile, options = torch.compile, dict(backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", functools.partial(compile, **options))
    torch.compiler.reset()
    flags = dict(recipe=recipe, precision="fp32", dropout=0.1 * (recipe == "paper"))
    eager, compiled = (make_run(tiny_gpt2, tmp_path, compile=c, **flags) for c in (False, True))
    losses, shapes = [], set()
    for run in eager, compiled:
        run.set_up()
        run.tokenized.tokens[::3, 3:] = run.tokenized.tokens[:200, 6:] = run.tokenized.eos
        for start, size in (0, 41), (100, 57), (300, 90), (500, 23), (700, 128):
            batch = run.tokenized.batch(np.arange(start, start + size), run.checkpoint.vocabulary)
            shapes.add((*batch.targets.shape, len(batch.packed_indices)))
            with torch.compiler.set_stance("fail_on_recompile" if start else "default"):
                losses.append(train.train_step(run.forward, run.optimizer, batch, "fp32"))
    assert all(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True))
    with torch.compiler.set_stance("fail_on_recompile"), raises(RuntimeError, match="recompile"):
        compiled.forward(batch._replace(ratings=batch.ratings.double()))  # so it is compiled
    tolerance = 0.05 if flags["dropout"] else 1e-4
    torch.testing.assert_close(losses[5:], losses[:5], rtol=tolerance, atol=0)


def test_torchrun_uses_gloo_without_nccl_and_refuses_mps(monkeypatch):
    with raises(ValueError, match="torchrun cannot train on mps.*--device cpu"):
        distributed.init_process_group(torch.device("mps"))
    backends = []
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(gpt2, "select_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(distributed.dist, "is_nccl_available", lambda: False)
    monkeypatch.setattr(distributed.dist, "init_process_group", backends.append)
    monkeypatch.setattr(distributed.dist, "get_rank", lambda: 0)
    distributed.init_process_group(torch.device("cuda"))
    assert backends == ["gloo"]
