"""Time uxrec beside the same method on transformers (peer.py), in one run on an idle machine.

    python experiments/bench.py generated.txt [--only PART...]
    python experiments/bench.py generated.txt --device cuda --only gpu-step generation whole
    python experiments/bench.py generated.txt --only default --data SET

The references in generated.txt are the sentences. Each job has its own process, so that its peak
memory is its own. The two sides of a ratio alternate, `--runs` times, and each figure is given as
its median, minimum and maximum.
"""

import argparse
import csv
import functools
import itertools
import json
import multiprocessing
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import data
import gpt2
import metrics
import train
import uxrec
from uxrec_extras import devices
from uxrec_extras.runs.extended import ExtendedRun

SMALL = 20_000, 1_400, 600  # records, users, items
TRIPADVISOR, YELP = data.TABLE_II["tripadvisor"][1:], data.TABLE_II["yelp"][1:]
HEAP_STEPS = 3  # warm-up steps, in which a heap that is never trimmed grows to its final size
GPU_STEPS = 100  # warmed up and timed, as the host runs ahead of a GPU
GPU_VARIANTS = {
    "ours, eager": dict(),
    "ours, compiled": dict(compile=True),
    "peer, fp32": dict(precision="fp32"),
    "peer, bf16 and fused Adam": dict(),
    "peer, bf16, fused Adam and compiled": dict(compile=True),
}
type Figures = dict[str, float]
worker_state: dict[str, train.Run] = {}  # the run that a GPU variant's process keeps between calls


def read_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(function: Callable[[], object]) -> float:
    start = read_clock()
    function()
    return read_clock() - start


def time_command(script: str, *arguments: object) -> float:
    command = [sys.executable, str(ROOT / script), *map(str, arguments)]
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True))


def get_peak_gb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 1e9
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e9


def make_data(args: argparse.Namespace, size: tuple[int, int, int]) -> str:
    """Write a set of `size` records, users and items: random IDs and ratings, real sentences."""
    (count, user_count, item_count), rng = size, np.random.default_rng(0)
    directory = args.scratch / "-".join(map(str, size))
    if not directory.exists():
        lines = metrics.read_lines(args.sentences)[::3]
        # Distinct objects, or the pickle would store each sentence once and load too fast.
        copies = [lines[index % len(lines)].encode().decode() for index in range(count)]
        columns = (rng.permutation(count) % n for n in (user_count, item_count, 5, count))
        records = [
            data.Record(f"u{user}", f"i{item}", int(rating) + 1, "room", "", copies[index], 0)
            for user, item, rating, index in zip(*columns, strict=True)
        ]
        data.write_dataset(data.Dataset("bench", records), directory)
    return str(directory)


def make_run(args: argparse.Namespace, dataset: str, **settings: Any) -> train.Run:
    flags = dict(data=dataset, model=args.model, device=args.device, recipe="paper") | settings
    run = ExtendedRun(train.Settings(**flags, out=tempfile.mkdtemp(dir=args.scratch)))
    run.set_up()
    return run


def make_peer_run(args: argparse.Namespace, dataset: str, fused: bool, **flags: Any) -> train.Run:
    """Return the same loop and batches around the peer's model."""
    from peer import Peer

    is_compiled = flags.pop("compile", False)  # with torch's defaults, which suit its fixed shapes
    run = make_run(args, dataset, **flags)
    run.model = Peer(run.model).to(run.device)
    group = {"params": run.model.parameters(), "peak_lr": 1e-3}
    run.optimizer = torch.optim.Adam([group], fused=fused or None)
    run.forward = torch.compile(run.model) if is_compiled else run.model
    return run


def save_untrained_model(run: train.Run) -> None:
    run.checkpoint.state = run.model.state_dict()
    run.write_checkpoint({"model.pt": run.checkpoint.to_dict()})


def time_step(run: train.Run, step_count: int, warmup_count: int) -> float:
    """Return the mean seconds of a step in `Run.fit`, on the epoch's first batches."""
    epoch = itertools.cycle(list(train.Run.iterate_batches(run)))
    batches, times = list(itertools.islice(epoch, warmup_count + step_count)), []

    def iterate_timed_batches() -> Iterator[np.ndarray]:
        yield from batches[:warmup_count]
        times.append(read_clock())
        yield from batches[warmup_count:]
        times.append(read_clock())
        raise TimeoutError  # leave the loop before validation

    run.iterate_batches = iterate_timed_batches
    with suppress(TimeoutError):
        run.fit()
    run.history.step = 0
    return (times[1] - times[0]) / step_count


def time_our_step(args: argparse.Namespace, dataset: str, precision: str) -> Figures:
    devices.keep_freed_memory()  # as train.py's main does
    run = make_run(args, dataset, precision=precision)
    return {"seconds": time_step(run, args.steps, HEAP_STEPS), "gb": get_peak_gb()}


def time_peer_step(args: argparse.Namespace, dataset: str, precision: str) -> Figures:
    run = make_peer_run(args, dataset, fused=False, precision=precision)
    return {"seconds": time_step(run, args.steps, 1), "gb": get_peak_gb()}


def compare_steps(args: argparse.Namespace, dataset: str) -> Figures:
    best, figures = gpt2.select_precision(gpt2.select_device(args.device)), {}
    for precision in sorted({best, "fp32"}):  # emulated bf16 would give meaningless ratios
        for side, job in {"ours": time_our_step, "peer": time_peer_step}.items():
            results = run_in_process(job, args, dataset, precision)
            figures |= {f"{side}, {precision}, {key}": results[key] for key in results}
    for ours, peers in (best, "fp32"), (best, best), ("fp32", "fp32"):
        ratio = figures[f"peer, {peers}, seconds"] / figures[f"ours, {ours}, seconds"]
        figures[f"ratio, our {ours} against their {peers}"] = ratio
    return figures


def warm_up_variant(args: argparse.Namespace, dataset: str, variant: str) -> float:
    """Build the variant's run in this process, and return the seconds that its warm-up takes."""
    flags = GPU_VARIANTS[variant] | {"save_every": 1e9}
    if variant.startswith("ours"):
        run = make_run(args, dataset, **flags)
    else:
        run = make_peer_run(args, dataset, fused="fused" in variant, **flags)
    worker_state["run"] = run
    return time_call(lambda: time_step(run, 1, GPU_STEPS))


def time_variant() -> float:
    return time_step(worker_state["run"], GPU_STEPS, 0)


def compare_gpu_steps(args: argparse.Namespace, dataset: str) -> Iterator[Figures]:
    """The variants warm up concurrently, as compiling is slow, and are then timed one at a time."""
    with ExitStack() as stack:
        pools = {variant: stack.enter_context(make_pool()) for variant in GPU_VARIANTS}
        futures = {name: pools[name].submit(warm_up_variant, args, dataset, name) for name in pools}
        figures = {}
        for variant, future in futures.items():
            if error := future.exception():
                data.log_info(f"{variant} failed: {error!r}")
                del pools[variant]
            else:
                figures[f"{variant}: warm-up seconds"] = future.result()
        while True:
            seconds = {name: pool.submit(time_variant).result() for name, pool in pools.items()}
            figures |= {f"{variant}: ms": 1000 * value for variant, value in seconds.items()}
            for ours, peers in itertools.product(seconds, repeat=2):
                if ours.startswith("ours") and peers.startswith("peer"):
                    figures[f"ratio: {ours}; {peers}"] = seconds[peers] / seconds[ours]
            yield dict(figures)


def compute_unfused_nll(lm: gpt2.GPT2, hidden: Tensor, targets: Tensor, _: None) -> Tensor:
    return F.cross_entropy(F.linear(hidden, lm.wte.weight), targets, reduction="none")


def attend_with_torch(layer: gpt2.Attention, *qkv: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*qkv, dropout_p=layer.dropout.p, is_causal=True)


def compute_padded_nll(lm: gpt2.GPT2, prompt: Tensor, batch: uxrec.Batch, bos: int) -> Tensor:
    hidden = lm.hidden(torch.cat((prompt, lm.wte(batch.inputs(bos))), 1))[:, prompt.size(1) :]
    nll = lm.nll(hidden.flatten(0, 1), batch.targets.flatten()).view_as(batch.targets)
    return nll.masked_fill(batch.get_padding_mask(), 0)


def ablate_speedups(args: argparse.Namespace, dataset: str) -> Figures:
    """Return how many times as long a step takes without each speed-up, on the same batch."""
    run = make_run(args, dataset)
    patches = {
        "packing": mock.patch.object(uxrec, "packed_nll", compute_padded_nll),
        "fused head and loss": mock.patch.object(gpt2.GPT2, "nll", compute_unfused_nll),
        "split dropout draws": mock.patch.object(gpt2.Dropout, "forward", torch.nn.Dropout.forward),
        "explicit attention": mock.patch.object(gpt2.Attention, "attend", attend_with_torch),
    }
    ablated = time_step(run, 1, 1)
    devices.keep_freed_memory()  # this cannot be undone, so it is first
    with_all = [time_step(run, 1, HEAP_STEPS - 1)]
    ratios = {"keeping freed memory": ablated / with_all[0]}
    for name, patch in patches.items():
        with patch:
            ablated = time_step(run, 1, 0)
        with_all.append(time_step(run, 1, 0))
        ratios[name] = ablated / statistics.mean(with_all[-2:])  # the steps before and after it
    return ratios | {"seconds with all": statistics.median(with_all)}


def compare_generation(args: argparse.Namespace, dataset: str) -> Figures:
    """Return sentences per second, for a test set and one at a time.

    Both sides get EOS where one real sentence for each item ends, so lengths need no training.
    """
    from peer import Peer

    run = make_run(args, dataset)
    save_untrained_model(run)
    ours, device, eos = uxrec.load(run.directory, args.device), run.device, run.tokenized.eos
    peer = Peer(run.model).to(device, ours.model.lm.fixed_head.dtype).eval()
    count, records = args.pairs or (1024 if device.type == "cpu" else 8192), run.dataset.records
    u, i = (torch.tensor(ids[:count]).to(device) for ids in (run.dataset.users, run.dataset.items))
    pairs, warmup_pairs = ([r[:2] for r in records[n : n + count]] for n in (0, count))
    prompts = ours.model.prompt(u, i)
    lengths = torch.tensor((run.tokenized.tokens[: len(ours.items)] != eos).sum(1), device=device)
    del run

    def force_length(items: Tensor, tokens: Any, scores: Tensor) -> Tensor:
        scores[:, eos] = torch.where(lengths[items] <= tokens.shape[1], 1e4, -1e4)
        return scores

    def generate_with_peer(count: int, size: int) -> list[list[int]]:
        sentences = []
        for prompt, items in zip(prompts[:count].split(size), i[:count].split(size), strict=True):
            sentences += peer.generate(prompt, functools.partial(force_length, items))
        return sentences

    def generate(users: Tensor, items: Tensor, *_: Any, **__: Any) -> list[list[int]]:
        step = uxrec.cached_step(ours.model.lm, ours.model.prompt(users, items), eos)
        return uxrec.greedy(lambda r, t: force_length(items[r], t, step(r, t)), len(users), eos)

    ours.model.generate = generate
    ours.explain_pairs(pairs[:16])
    assert list(map(len, generate_with_peer(128, 128))) == lengths[i[:128]].tolist()
    rates = {"peer": count / time_call(lambda: generate_with_peer(count, 128))}
    rates |= {"peer, one": 8 / time_call(lambda: generate_with_peer(8, 1))}
    rates["ours, one"] = 8 / time_call(lambda: [ours.explain(*pair) for pair in pairs[:8]])
    devices.keep_freed_memory()  # as train.py does
    ours.explain_pairs(warmup_pairs)  # a whole test set builds its kernels early on
    rates["ours"] = count / time_call(lambda: ours.explain_pairs(pairs))
    ratios = {f"ratio{s}": rates[f"ours{s}"] / rates[f"peer{s}"] for s in ("", ", one")}
    return rates | ratios


def time_default_run(args: argparse.Namespace) -> Figures:
    """Time a whole default run on real reviews, and then its answers to 1,024 pairs."""
    records, out = data.load(args.data).records, tempfile.mkdtemp(dir=args.scratch)
    rows = np.random.default_rng(0).permutation(len(records))[:1024]
    with (pairs := args.scratch / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("user", "item"), *(records[row][:2] for row in rows)])
    flags = "--data", args.data, "--model", args.model, "--out", out, "--device", args.device
    return {
        "train.py": time_command("train.py", *flags),
        "uxrec.py --pairs": time_command("uxrec.py", out, "--pairs", pairs, *flags[-2:]),
    }


def time_whole_command(args: argparse.Namespace, dataset: str) -> Figures:
    """Time `train.py --recipe paper` for ten epochs, as in the authors' logs; for a GPU."""
    out = Path(tempfile.mkdtemp(dir=args.scratch))
    flags = "--data", dataset, "--model", args.model, "--out", out, "--device", args.device
    seconds = time_command("train.py", *flags, *"--recipe paper --epochs 10 --patience 10".split())
    ends = [json.loads(line)["seconds"] for line in metrics.read_lines(out / "log.jsonl")]
    return {"seconds": seconds, "first epoch": ends[0], "later epochs": np.median(np.diff(ends))}


def time_host_work(args: argparse.Namespace, dataset: str) -> Figures:
    """Return the CPU seconds of a one-step run, with what a GPU would compute replaced by stubs."""

    def forward(model: uxrec.UXRec, batch: uxrec.Batch) -> uxrec.Losses:
        total = model.weighting.lambdas.sum()
        return uxrec.Losses(total, torch.ones(2), torch.ones(len(batch.users)))

    def generate(model: uxrec.UXRec, users: Tensor, *_: Any, **__: Any) -> list[list[int]]:
        sentences = run.tokenized.tokens[users.numpy()].tolist()
        return [[token for token in tokens if token != model.eos] for tokens in sentences]

    devices.keep_freed_memory()
    start = time.process_time()
    with mock.patch.multiple(uxrec.UXRec, forward=forward, generate=generate):
        (run := make_run(args, dataset, max_steps=1)).fit_and_score()
    return {"CPU seconds": time.process_time() - start}


def time_at_scale(args: argparse.Namespace, dataset: str) -> Figures:
    """Return the seconds to load a set, and the milliseconds to rank its items for one user."""
    start, run = read_clock(), make_run(args, dataset)
    figures = {"seconds to the first step": read_clock() - start, "gb": get_peak_gb()}
    save_untrained_model(run)
    model = uxrec.load(run.directory, args.device)
    model.catalog.liked = model.catalog.highest  # the worst case, in which every item is rated
    calls = [functools.partial(model.rank_items, user, 10) for user in model.catalog.users[:51]]
    return figures | {"ms to rank": 1000 * statistics.median([*map(time_call, calls)][1:])}


def time_short_commands(args: argparse.Namespace, dataset: str) -> Figures:
    save_untrained_model(run := make_run(args, dataset))
    pair = "--user", run.dataset.user_ids[0], "--item", run.dataset.item_ids[0]
    return {
        "train.py --help": time_command("train.py", "--help"),
        "uxrec.py, first answer": time_command("uxrec.py", run.directory, *pair),
        "metrics.py": time_command("metrics.py", args.sentences),
    }


def make_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_in_process(job: Callable[..., Any], *arguments: object) -> Any:
    with make_pool() as pool:
        return pool.submit(job, *arguments).result()


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{match[1] if match else platform.processor()}, {torch.get_num_threads()} threads"


def iterate_runs(part: str, args: argparse.Namespace) -> Iterator[Figures]:
    """Yield the figures of one run of `part` after another."""
    dataset = make_data(
        args, {"scale": YELP, "whole": TRIPADVISOR, "host": TRIPADVISOR}.get(part, SMALL)
    )
    if part == "gpu-step":
        yield from compare_gpu_steps(args, dataset)
    while part == "step":
        yield compare_steps(args, dataset)
    while part == "default":
        yield time_default_run(args)
    jobs = dict(generation=compare_generation, tricks=ablate_speedups, scale=time_at_scale)
    jobs |= dict(commands=time_short_commands, whole=time_whole_command, host=time_host_work)
    while True:
        yield run_in_process(jobs[part], args, dataset)


def main(argv: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("sentences", type=Path, help="a generated.txt")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed in each run, after a warm-up")
    parser.add_argument("--pairs", type=int, help="for `generation` (default: 1,024; GPU: 8,192)")
    parser.add_argument("--data", help="for `default`: real reviews")
    parts = [
        "step",
        "generation",
        "tricks",
        "scale",
        "commands",
        "host",
        "default",
        "gpu-step",
        "whole",
    ]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts[:-3])
    args = parser.parse_args(argv)
    if "default" in args.only and not args.data:
        parser.error("`default` needs --data")
    device = gpt2.select_device(args.device)
    results: dict[str, Any] = {"hardware": describe_hardware(device), "torch": torch.__version__}
    results |= {"precision": gpt2.select_precision(device), "model": args.model, "runs": args.runs}
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        for part in args.only:
            runs = []
            for figures in itertools.islice(iterate_runs(part, args), args.runs):
                runs.append(figures)
                print(part, figures, file=sys.stderr, flush=True)
            columns = {key: sorted(run[key] for run in runs) for key in runs[0]}
            results[part] = {
                key: f"{statistics.median(values):.3g} ({values[0]:.3g} to {values[-1]:.3g})"
                for key, values in columns.items()
            }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
