"""The paper's model: section III, Eqs. 1-10, and greedy decoding.

    python uxrec.py RUN --user U --item I        # or: uxrec.load(RUN).explain(U, I)

In order: the model, which needs only gpt2.py; sampling; two speed-ups; saving and loading.
Shapes: B batch, T positions, P prompt length, N tokens without padding, D width, V vocabulary.
"""

import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tiktoken
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

import gpt2

# Only `load`, `main` and `read_contents` use the package: for answers, and for older formats.
lazy from uxrec_extras.recommend import answers, ask
lazy from uxrec_extras.runs import migrate

MAX_TOKENS = 20  # in a sentence, before its EOS
TASKS = ("text", "rating")  # the losses of UXRec.forward, in its order

# Maps sentences' row indices (B,) and their tokens so far (B, T) to the next token's scores (B, V).
# Scores are logits up to a constant per row, and the next call may overwrite them.
Step = Callable[[np.ndarray, np.ndarray], np.ndarray | Tensor]


class Batch(NamedTuple):
    users: Tensor  # (B,) indices
    items: Tensor  # (B,) indices
    ratings: Tensor  # (B,)
    targets: Tensor  # (B, T) each sentence's tokens, padded with EOS
    lengths: Tensor  # (B,) the number of real targets: the sentence and one EOS
    packed_indices: Tensor  # (N,) for packed_nll: row * T + position of each real target
    vocabulary: Tensor | None = None  # if given, the only tokens in Eq. 3's softmax

    def to(self, device: torch.device | str) -> Batch:
        """Copy the batch to `device`. On CUDA, use pinned memory and `non_blocking=True`."""
        is_cuda = torch.device(device).type == "cuda"

        def copy_tensor(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if is_cuda and tensor.is_cpu else tensor).to(
                device, non_blocking=is_cuda
            )

        return Batch._make(None if tensor is None else copy_tensor(tensor) for tensor in self)

    def inputs(self, bos: int) -> Tensor:
        """Return the targets shifted right by one position, with `bos` first; (B, T)."""
        return F.pad(self.targets[:, :-1], (1, 0), value=bos)

    def get_padding_mask(self) -> Tensor:
        """Return True where a target is padding; (B, T)."""
        return (
            torch.arange(self.targets.size(1), device=self.lengths.device) >= self.lengths[:, None]
        )


class Losses(NamedTuple):
    total: Tensor  # the objective
    tasks: Tensor  # one loss for each of TASKS, unweighted
    nll: Tensor  # (B,) each sentence's, summed over its tokens


class UncertaintyLoss(nn.Module):
    """Combines any number of task losses, with one λ for each (section III-C).

    With the "fixed" weighting, λ is the task's weight and is not learned. With the others, λ is
    the task's uncertainty, and the weight is 1 / 2λ². Each λ starts at 1 unless `initial` is given.
    """

    WEIGHTINGS: tuple[str, ...] = ("uncertainty", "kendall", "fixed")
    # Without a floor, a loss of 0 would drive λ to 0, and its weight to infinity.
    MIN_LAMBDA_SQUARED = 1e-4

    def __init__(
        self, tasks: int, weighting: str = "uncertainty", initial: Sequence[float] = ()
    ) -> None:
        super().__init__()
        if weighting not in self.WEIGHTINGS:
            raise ValueError(f"weighting must be one of {self.WEIGHTINGS}, got {weighting!r}")
        lambdas = torch.tensor([float(value) for value in initial] or [1.0] * tasks)
        if len(lambdas) != tasks:
            raise ValueError(f"initial has {len(lambdas)} values of λ for {tasks} tasks")
        self.weighting = weighting
        self.lambdas = nn.Parameter(lambdas, requires_grad=weighting != "fixed")

    def forward(self, *losses: Tensor) -> Tensor:
        if len(losses) != len(self.lambdas) or any(loss.numel() != 1 for loss in losses):
            shapes = [tuple(loss.shape) for loss in losses]
            raise ValueError(f"expected {len(self.lambdas)} losses that are scalars, got {shapes}")
        L, square = torch.stack([loss.squeeze() for loss in losses]), self.get_lambda_squared()
        if self.weighting == "fixed":
            return (self.lambdas * L).sum()  # Eq. 8
        if self.weighting == "kendall":
            return (L / (2 * square) + square.log() / 2).sum()  # Eq. 9
        return (L / (2 * square) + square.log1p()).sum()  # Eq. 10

    def end_epoch(self, losses: Tensor) -> None:
        """Receive each task's mean training loss. A weighting with state updates it here."""

    def compute_weights(self, losses: Tensor) -> Tensor:
        """Return the weight in use for each task: the total's derivative at `losses`."""
        losses = losses.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(self(*losses), losses)[0]

    def get_lambda_squared(self) -> Tensor:
        """Return λ², with a floor. Unlike `clamp`, this keeps a gradient at the floor."""
        # The value of `floor` is constant, and its derivative with respect to λ is 1.
        floor = self.lambdas - self.lambdas.detach() + self.MIN_LAMBDA_SQUARED**0.5
        return torch.where(self.lambdas.abs() < floor, floor, self.lambdas).square()


class UXRec(nn.Module):
    """A user vector and an item vector prompt GPT-2, and their dot product is the rating."""

    def __init__(
        self, lm: gpt2.GPT2, n_users: int, n_items: int, eos: int, weighting: UncertaintyLoss
    ) -> None:
        super().__init__()
        self.lm, self.weighting = lm.train(), weighting.train()  # as any new module is
        self.eos = eos  # GPT-2's <|endoftext|> is both BOS and EOS
        self.users = gpt2.embedding(n_users, lm.config.n_embd, bound=0.1)
        self.items = gpt2.embedding(n_items, lm.config.n_embd, bound=0.1)
        # This is 1 in the paper. The default recipe has vectors of larger norm, and lowers it.
        self.dot_scale = nn.Buffer(torch.ones(()))

    def forward(self, batch: Batch) -> Losses:
        nll = self.compute_token_losses(batch).sum(1)
        text = (nll / batch.lengths).mean()  # Eq. 4
        losses = text, self.rating_loss(batch)
        return Losses(self.weighting(*losses), torch.stack(losses), nll)

    def prompt(self, users: Tensor, items: Tensor) -> Tensor:
        """Map indices (B,) and (B,) to the prompt (B, P, D). In the paper, P is 2."""
        return torch.stack((self.users(users), self.items(items)), 1)  # Eqs. 2 and 1

    def compute_token_losses(self, batch: Batch) -> Tensor:
        """Return Eq. 3's -log z; (B, T). `plain_nll` gives the same values, more slowly."""
        return packed_nll(self.lm, self.prompt(batch.users, batch.items), batch, self.eos)

    def rate(self, users: Tensor, items: Tensor) -> Tensor:
        """Map indices (B,) and (B,) to ratings (B,)."""
        return self.dot_scale * (self.users(users) * self.items(items)).sum(1)  # Eq. 6

    def rating_loss(self, batch: Batch) -> Tensor:
        return F.mse_loss(self.rate(batch.users, batch.items), batch.ratings)  # Eq. 7

    @torch.no_grad()
    def generate(
        self,
        users: Tensor,
        items: Tensor,
        start: Sequence[int] = (),
        limit: int = MAX_TOKENS,
        sampler: Sampler | None = None,
    ) -> list[list[int]]:
        """Return each pair's sentence as tokens. `start` and `limit` are those of `greedy`."""
        step: Step = cached_step(self.lm, self.prompt(users, items), self.eos, limit)
        step = sampler.add_noise(step) if sampler else step
        return greedy(step, len(users), self.eos, start, limit, self.lm.vocabulary)

    def prepare_for_inference(self, precision: str, vocabulary: Sequence[int] = ()) -> None:
        """Cast and freeze the weights for faster decoding. The model cannot train afterwards."""
        self.eval().requires_grad_(False)
        self.lm.prepare_for_inference(precision, vocabulary)


def plain_nll(lm: gpt2.GPT2, prompt: Tensor, batch: Batch, bos: int) -> Tensor:
    """Return -log z of each target given [u, i, BOS, the earlier tokens]; (B, T), 0 on padding."""
    x = torch.cat((prompt, lm.wte(batch.inputs(bos))), 1)  # (B, P + T, D)
    states = lm.hidden(x)[:, prompt.size(1) :]
    with gpt2.autocast(x.device, "fp32"):  # bf16 is too coarse for GPT-2's logits, near -100
        log_z = F.linear(states, lm.wte.weight).log_softmax(2)  # Eq. 3, with b at 0
    if batch.vocabulary is not None:
        log_z = log_z - log_z[:, :, batch.vocabulary].logsumexp(2, keepdim=True)
    nll = -log_z.gather(2, batch.targets[:, :, None])[:, :, 0]
    return nll.masked_fill(batch.get_padding_mask(), 0)


def greedy(
    step: Step,
    count: int,
    eos: int,
    start: Sequence[int] = (),
    limit: int = MAX_TOKENS,
    vocabulary: Sequence[int] = (),
) -> list[list[int]]:
    """Decode `count` sentences, each until `eos` or `limit` tokens (Eq. 5, greedily).

    Each begins with the tokens `start`. If `step` scores only some tokens, `vocabulary` lists them.
    """
    if len(start) > limit:
        raise ValueError(f"start has {len(start)} tokens, and limit is {limit}")
    output_tokens = np.full((count, limit), eos)
    output_tokens[:, : len(start)] = start
    rows, token_ids = np.arange(count), np.asarray(vocabulary)  # `rows` are the unfinished ones
    for t in range(len(start), limit):
        best = argmax(step(rows, output_tokens[rows, :t]))
        output_tokens[rows, t] = token_ids[best] if len(token_ids) else best
        rows = rows[output_tokens[rows, t] != eos]
        if len(rows) == 0:
            break
    return [row[row != eos].tolist() for row in output_tokens]


def argmax(scores: np.ndarray | Tensor) -> np.ndarray:
    """Map scores (B, V) to each row's best column (B,)."""
    if isinstance(scores, np.ndarray):
        return scores.argmax(1)
    if scores.is_cpu and scores.dtype == torch.float32:
        return scores.numpy().argmax(1)
    # numpy has no bf16. On a GPU, this also copies only (B,) indices to the host.
    return scores.max(1).indices.cpu().numpy()


# ---- The paper ends here. Sampling and two speed-ups follow. ----


class Sampler:
    """Makes `greedy` sample: the argmax of scores + T * Gumbel noise has softmax(scores / T)."""

    def __init__(self, temperature: float, seed: int = 0, device: torch.device | str = "cpu"):
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
        if not 0 <= seed <= 2**32:
            raise ValueError(f"seed must be from 0 to {2**32}, got {seed}")
        self.temperature, self.generator = temperature, torch.Generator(device).manual_seed(seed)

    def add_noise(self, step: Step) -> Step:
        def noisy_step(rows: np.ndarray, tokens: np.ndarray) -> Tensor:
            scores = torch.as_tensor(step(rows, tokens))
            uniform = torch.rand(scores.shape, generator=self.generator, device=scores.device)
            return scores - self.temperature * uniform.log_().neg_().log_()

        return noisy_step if self.temperature else step


def packed_nll(lm: gpt2.GPT2, prompt: Tensor, batch: Batch, bos: int) -> Tensor:
    """Return `plain_nll`, without computing the linear layers on the padding."""
    (B, T), P = batch.targets.shape, prompt.size(1)
    text_packing = gpt2.Packing(batch.packed_indices, B, T)
    x = torch.cat(
        (prompt.flatten(0, 1), lm.wte(text_packing.unpad(batch.inputs(bos))))
    )  # (BP + N, D)
    grid = torch.arange(B * (P + T), device=x.device).view(B, P + T)
    packed_indices = torch.cat((grid[:, :P].flatten(), text_packing.unpad(grid[:, P:])))
    hidden = lm.hidden(x, gpt2.Packing(packed_indices, B, P + T))[B * P :]
    nll = text_packing.pad(lm.nll(hidden, text_packing.unpad(batch.targets), batch.vocabulary))
    return nll.masked_fill(batch.get_padding_mask(), 0)


def make_batch(
    users: ArrayLike, items: ArrayLike, ratings: ArrayLike, tokens: Sequence[Any] | Any, eos: int
) -> Batch:
    """Build a batch on the CPU from (B,) indices and ratings, as lists, arrays or tensors.

    `tokens` is a list of B sentences of any lengths, or a (B, T) array that is padded with `eos`.
    """
    targets, lengths = pad_sentences(tokens, eos)
    padding = (np.arange(targets.shape[1]) >= lengths[:, None]).ravel()
    # The real targets first. Padding then rounds N up, as kernels are built for each shape.
    packed_count = math.ceil(lengths.sum() / 64) * 64
    packed_indices = np.argsort(padding, kind="stable")[:packed_count]
    u, i, r = (torch.tensor(to_list(column)) for column in (users, items, ratings))
    if not u.shape == i.shape == r.shape == lengths.shape:
        shapes = [tuple(column.shape) for column in (u, i, r)]
        raise ValueError(f"users, items and ratings must have shape {lengths.shape}, got {shapes}")
    text = map(torch.from_numpy, (targets, lengths, packed_indices))
    return Batch(u.long(), i.long(), r.float(), *text)


def to_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def pad_sentences(tokens: Sequence[Any] | Any, eos: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets (B, T), each ending at its first `eos`, and their lengths (B,)."""
    rows = list(map(to_list, tokens))
    # Token 0 is "!", so padding with 0, the default of `pad_sequence`, would be trained on as text.
    zero_suffix = [0] if hasattr(tokens, "shape") else [0, 0]
    is_eos_padded = any(row[-1:] == [eos] for row in rows)
    lengths = np.array([(*row, eos).index(eos) + 1 for row in rows])
    targets = np.full((len(rows), lengths.max()), eos, dtype=np.int64)
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        if row[-len(zero_suffix) :] == zero_suffix and eos not in row and not is_eos_padded:
            raise ValueError(
                f"tokens[{index}] appears to be padded with 0, which is a token. Pad with "
                f"eos={eos}, pass unpadded lists, or end each sentence with eos"
            )
        if not set(row[length:]) <= {eos, 0}:
            raise ValueError(f"tokens[{index}] has text after eos={eos}: do not add BOS")
        targets[index, : length - 1] = row[: length - 1]
    return targets, lengths


def cached_step(
    lm: gpt2.GPT2, prompt: Tensor, bos: int, limit: int = MAX_TOKENS
) -> Callable[[np.ndarray, np.ndarray], Tensor]:
    """Return a `Step` that scores the token after [prompt[rows], BOS, tokens].

    A call that appends one token to some of the last call's rows computes only that position.
    Any other call, as when a beam search reorders its hypotheses, recomputes every position.
    """
    cache, score = gpt2.KVCache(0), lm.scorer(len(prompt))
    last_rows = last_tokens = np.zeros(0, dtype=np.int64)  # the last call's arguments
    cache_rows = last_rows  # the index of each of those rows in the cache

    @torch.no_grad()
    def step(rows: np.ndarray, tokens: np.ndarray) -> Tensor:
        nonlocal cache, last_rows, last_tokens, cache_rows
        ids, is_kept = torch.as_tensor(tokens, device=prompt.device), np.isin(last_rows, rows)
        is_same_rows = tokens.shape[1] > 0 and np.array_equal(last_rows[is_kept], rows)
        if is_same_rows and np.array_equal(last_tokens[is_kept], tokens[:, :-1]):  # one new token
            x = ids[:, -1:]
            if not is_kept.all():
                cache_rows = cache_rows[is_kept]
                cache.rows = torch.as_tensor(cache_rows, device=prompt.device)
        else:
            cache, cache_rows = gpt2.KVCache(prompt.size(1) + limit), np.arange(len(rows))
            x = torch.cat((prompt[rows], lm.wte(F.pad(ids, (1, 0), value=bos))), 1)
        last_rows, last_tokens = np.array(rows), np.array(tokens)
        return score(lm.hidden(x, cache=cache)[:, -1])

    return step


# ---- A trained model: batched prediction, saving and loading ----

FORMAT = 5  # of model.pt and resume.pt. It only adds optional entries to format 4.
RATING_BATCH_SIZE = 1024  # so that their vectors stay in a CPU's cache
SOURCE_ADVICE = "Open the run with the source code that trained it"


@dataclass
class Catalog:
    """The IDs and the rating scale of a model's data. The field names are saved in model.pt."""

    users: list[str]
    items: list[str]
    guests: list[str]  # users without a vector, because all their reviews were dropped
    reviewed: list[list[int]]  # the items of each of `users`, and then of `guests`
    reviews: list[int]  # each item's number of training reviews
    lowest: float  # of the training ratings
    highest: float
    liked: float  # the lowest rating that counts as positive
    shift: float = 0.0  # a rating is shift + scale * Eq. 6
    scale: float = 1.0
    cold_users: list[int] = field(default_factory=list)  # those with no training record


@dataclass
class Checkpoint:
    """The contents of model.pt."""

    config: gpt2.Config
    weighting: str
    tokenizer: tiktoken.Encoding
    catalog: Catalog
    vocabulary: list[int] = field(default_factory=list)  # the decodable tokens; empty for all
    state: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # JSON texts that uxrec_extras adds

    def to_dict(self) -> dict[str, Any]:
        """Return only tensors and strings, so that loading them cannot run code."""
        tokens = self.tokenizer.decode_tokens_bytes(range(self.tokenizer.n_vocab))
        metadata = {
            "config": asdict(self.config),
            "weighting": self.weighting,
            "catalog": vars(self.catalog),
            "tokens": [token.decode("latin-1") for token in tokens],
            "vocabulary": self.vocabulary,
        }
        return {"about": json.dumps(metadata), "state": self.state, "extras": self.extras}


class Predictor:
    """A model's ratings and sentences for any number of pairs, in batches that fit in memory."""

    def __init__(self, model: UXRec, checkpoint: Checkpoint, precision: str) -> None:
        self.model, self.precision = model, precision
        self.catalog, self.tokenizer = checkpoint.catalog, checkpoint.tokenizer
        self.device = next(model.parameters()).device
        # Decoding may use as much memory as the gradients and one of Adam's moments did.
        memory_budget_bytes = max(8 * sum(p.numel() for p in model.parameters()), 2**28)
        config = checkpoint.config
        cache_size = 2 * config.n_layer * (2 + MAX_TOKENS) * config.n_embd  # an estimate, at P = 2
        batch_size = memory_budget_bytes // (4 * (cache_size + config.vocab_size)) + 1
        self.batch_size = min(batch_size, 512 if self.device.type == "cpu" else 2048)

    @torch.no_grad()
    def predict_ratings(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return ratings on the data's scale, clipped to its range."""
        catalog, model = self.catalog, self.model.eval()
        batches = (self.to_tensor(ids).split(RATING_BATCH_SIZE) for ids in (users, items))
        outputs = torch.cat([model.rate(*pairs) for pairs in zip(*batches, strict=True)])
        ratings = catalog.shift + catalog.scale * outputs.cpu().numpy().astype(float)
        return np.clip(ratings, catalog.lowest, catalog.highest)

    def generate_sentences(
        self, users: np.ndarray, items: np.ndarray, start: str = "", sampler: Sampler | None = None
    ) -> Iterator[str]:
        """Yield each pair's sentence. On an out-of-memory error, halve the batch size and retry."""
        start_tokens, model = self.tokenizer.encode_ordinary(start), self.model.eval()
        u, i = self.to_tensor(users), self.to_tensor(items)
        while size := min(len(u), self.batch_size):
            try:
                with torch.no_grad(), gpt2.autocast(self.device, self.precision):
                    output_tokens = model.generate(
                        u[:size], i[:size], start_tokens, sampler=sampler
                    )
            except (MemoryError, RuntimeError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size = size // 2
            else:
                yield from (gpt2.decode(self.tokenizer, tokens) for tokens in output_tokens)
                u, i = u[size:], i[size:]

    def to_tensor(self, ids: np.ndarray) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self.device)


def find_id_parameters(model: UXRec, catalog: Catalog) -> tuple[list[Tensor], list[Tensor]]:
    """Return the parameters that have a row for each user, and those that have one for each item.

    They are found by shape, in a copy of the model with one more user and two more items. So a
    table that you add to `UXRec` is included, under any name.
    """
    with torch.device("meta"):
        lm, weighting = gpt2.GPT2(model.lm.config), UncertaintyLoss(len(TASKS))
        larger = type(model)(lm, len(catalog.users) + 1, len(catalog.items) + 2, 0, weighting)
    by_extra_rows: dict[int, list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.dim() and not name.startswith(("lm.", "weighting.")):
            by_extra_rows[len(larger.get_parameter(name)) - len(parameter)].append(parameter)
    return by_extra_rows[1], by_extra_rows[2]


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU and on MPS, torch raises a plain RuntimeError, so this matches its message."""
    pattern = "out of memory|allocate memory|not enough memory|bad_alloc"
    return isinstance(error, MemoryError) or bool(re.search(pattern, str(error)))


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception in the block to an OSError that names `path` as corrupt."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise OSError(f"not enough memory to read {path}") from error
        raise OSError(f"{path} is truncated or is not a uxrec checkpoint") from error


def read_contents(path: Path) -> dict[str, Any]:
    """Return the contents of a model.pt or resume.pt, in the current format."""
    with path.open("rb") as file, wrap_read_errors(path):
        contents = torch.load(file, "cpu", weights_only=True)
        version = int(contents["uxrec_format"])
    if 4 <= version <= FORMAT:
        return contents
    if not 2 <= version < FORMAT:
        advice = ": upgrade uxrec" if version > FORMAT else ", which no release wrote"
        raise OSError(f"{path} has format {version}{advice}")
    require_extras(f"{path} has format {version}, and opening that")
    with wrap_read_errors(path):
        return migrate.upgrade_checkpoint(contents)


def check_state_shapes(model: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    expected_shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    with wrap_read_errors(path):
        actual_shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
    for key in sorted(expected_shapes | actual_shapes):
        actual = actual_shapes.get(key, "(missing)")
        expected = expected_shapes.get(key, "no such tensor")
        if actual != expected:
            raise OSError(
                f"{path}: tensor {key!r} has shape {actual}; {type(model).__name__} expects "
                f"{expected}. {SOURCE_ADVICE}"
            )


def read_model(run: str | Path) -> tuple[UXRec, Checkpoint]:
    """Return the model in a run directory, on the CPU, and the rest of its checkpoint."""
    contents = read_contents(path := Path(run) if Path(run).is_file() else Path(run, "model.pt"))
    with wrap_read_errors(path):
        metadata, state, extras = (
            json.loads(contents["about"]),
            contents["state"],
            contents["extras"],
        )
        config_fields, catalog = dict(metadata["config"]), Catalog(**metadata["catalog"])
        tokenizer = gpt2.make_tokenizer(metadata["tokens"])
        weighting, vocabulary = str(metadata["weighting"]), metadata["vocabulary"]
    # The file is intact. From here on, an error means that the source differs or has a bug.
    if unknown := sorted(config_fields.keys() - gpt2.Config.__dataclass_fields__.keys()):
        raise OSError(f"{path}: gpt2.Config has no field {unknown[0]!r}. {SOURCE_ADVICE}")
    if weighting not in UncertaintyLoss.WEIGHTINGS:
        raise OSError(f"{path}: UncertaintyLoss has no weighting {weighting!r}. {SOURCE_ADVICE}")
    with torch.device("meta"):  # shapes only: the saved tensors replace them
        lm = gpt2.GPT2(config := gpt2.Config(**config_fields))
    with torch.random.fork_rng([]):
        counts, eos = (len(catalog.users), len(catalog.items)), tokenizer.eot_token
        model = UXRec(lm, *counts, eos, UncertaintyLoss(len(TASKS), weighting))
    check_state_shapes(model, state, path)
    model.load_state_dict(state, assign=True)
    return model.eval(), Checkpoint(
        config, weighting, tokenizer, catalog, vocabulary, state, extras
    )


def require_extras(operation: str) -> None:
    if not find_spec("uxrec_extras"):
        raise OSError(f"{operation} needs the package uxrec_extras/, which is not installed")


def load(run: str | Path, device: str = "auto", precision: str = "auto") -> answers.Recommender:
    """Return the model in a run directory, for inference. It needs no data set or network."""
    require_extras("inference")
    return answers.load(run, device, precision)


def main() -> None:
    try:
        require_extras("inference")
    except OSError as error:
        sys.exit(f"error: {error}")
    ask.main()


if __name__ == "__main__":
    main()
