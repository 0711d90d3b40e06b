"""GPT-2 from scratch: the network, its published weights and its tokenizer.

This is the language model of the paper's section III-A, and it stands alone:

    python gpt2.py "The hotel was"

In order: the plain network; its speed-ups; devices; weights and the tokenizer.
Shapes: B batch, T positions, N tokens without padding, D width, H heads, V vocabulary.
"""

import argparse
import http.client
import json
import math
import os
import re
import sys
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import URLError

import tiktoken
import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    layer_norm_epsilon: float = 1e-5
    dropout: float = 0.1


# ---- The network. Module names are those of the published weights. ----
# `packing` and `cache` are speed-ups, defined below. On a first reading, take both as None.


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, packing: Packing | None, cache: KVCache | None) -> Tensor:
        qkv = self.c_attn(x)
        if packing:
            qkv = packing.pad(qkv)  # only attention needs the (B, T) layout
        q, k, v = (t.unflatten(2, (self.n_head, -1)).transpose(1, 2) for t in qkv.chunk(3, 2))
        if cache:
            k, v = cache.extend(self, k, v)
        if q.is_cuda and not cache:
            p = self.dropout.p if self.training else 0.0
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        else:
            y = self.attend(q, k, v)
        y = y.transpose(1, 2).flatten(2)
        return self.c_proj(packing.unpad(y) if packing else y)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention on (B, H, T, D/H). A single query is the last, and sees every key.

        torch's kernel is slower on a CPU at these lengths, and on CUDA it may spend time planning
        each of the many shapes that decoding produces.
        """
        T = q.size(2)
        scores = q @ k.contiguous().mT / math.sqrt(q.size(3))
        if T > 1:
            scores = scores + scores.new_full((T, T), -math.inf).triu(1)
        return self.dropout(scores.softmax(3)) @ v


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.gelu = nn.GELU(approximate="tanh")
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.gelu(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, packing: Packing | None, cache: KVCache | None) -> Tensor:
        x = x + self.dropout(self.attn(self.ln_1(x), packing, cache))
        return x + self.dropout(self.mlp(self.ln_2(x)))


class GPT2(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.wte = embedding(config.vocab_size, config.n_embd, 0.03)
        self.wpe = embedding(config.n_positions, config.n_embd, 0.02)
        self.dropout = Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        # `prepare_for_inference` sets these two.
        self.fixed_head: Tensor | None
        self.register_buffer("fixed_head", None, persistent=False)
        self.vocabulary: Sequence[int] = ()

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        """Map token ids (B, T) or embeddings (B, T, D) to logits (B, T, V)."""
        return F.linear(self.hidden(x, cache=cache), self.wte.weight)  # the head is tied

    def hidden(
        self, x: Tensor, packing: Packing | None = None, cache: KVCache | None = None
    ) -> Tensor:
        """Map ids (B, T) or embeddings (B, T, D) to final states. If packed, N replaces B, T."""
        if not x.is_floating_point():
            x = self.wte(x)
        if packing:
            positions = packing.indices % packing.T
        else:
            start = cache.advance(x.size(1)) if cache else 0
            if start + x.size(1) > self.config.n_positions:
                raise ValueError(f"the input exceeds n_positions={self.config.n_positions}")
            positions = torch.arange(start, start + x.size(1), device=x.device)
        x = self.dropout(x + self.wpe(positions))
        for block in self.h:
            x = block(x, packing, cache)
        return self.ln_f(x)

    # ---- The plain network ends here. These methods are faster forms of `forward`'s head. ----

    def nll(self, hidden: Tensor, targets: Tensor, vocabulary: Tensor | None = None) -> Tensor:
        """Return -log softmax(logits)[target] (N,), for final states (N, D) and targets (N,).

        A target of -100 has a loss of 0. Any other target that is not a token is an error.
        Given a sorted `vocabulary` that holds all the targets, the softmax is over its tokens only.
        """
        if hidden.dim() != 2 or targets.shape != hidden.shape[:1]:
            shapes = f"{tuple(hidden.shape)} and {tuple(targets.shape)}"
            raise ValueError(f"nll expects states (N, D) and targets (N,), got {shapes}")
        ignored = targets == IGNORE_INDEX
        weight: Tensor = self.wte.weight
        if vocabulary is not None:
            columns = torch.searchsorted(vocabulary, targets).clamp(max=len(vocabulary) - 1)
            weight = weight[vocabulary]
            targets = columns.masked_fill(
                vocabulary[columns] != targets, len(vocabulary)
            )  # invalid
        nll = HeadLoss.apply(hidden, weight, self.head(weight), targets.masked_fill(ignored, 0))
        return nll.masked_fill(ignored, 0)

    def scorer(self, rows: int) -> Callable[[Tensor], Tensor]:
        """Return a function that maps final states (B, D) to scores (B, V).

        Scores are logits less a constant, which puts the best near 0, where bf16 is precise.
        If `vocabulary` is set, only its tokens are scored. Calls on up to `rows` states reuse one
        buffer.
        """
        head = self.head(self.wte.weight) if self.fixed_head is None else self.fixed_head
        count = len(self.vocabulary) or self.config.vocab_size
        shift, out = head.new_full((1,), -TOP_LOGIT), head.new_empty(rows, len(head))

        def score(hidden: Tensor) -> Tensor:
            buffer = out[: len(hidden)] if len(hidden) <= rows else None
            scores = torch.addmm(shift, hidden.to(head.dtype), head.T, out=buffer)
            return scores[:, :count]

        return score

    def head(self, weight: Tensor) -> Tensor:
        """Return the output matrix: `weight`, rows of `wte`, centred and in the autocast dtype.

        GPT-2's logits are near -100, where bf16's spacing is 0.5. Subtracting one vector from
        every row moves them near 0 and does not change the softmax. Zero rows pad the height to a
        multiple of 64, for which matrix kernels are much faster.
        """
        wte = self.wte.weight.detach()
        weight, centre = weight.detach(), wte[:CENTRING_TOKENS].mean(0)
        dtype = torch.bfloat16 if torch.is_autocast_enabled(wte.device.type) else wte.dtype
        head = wte.new_empty(math.ceil(len(weight) / 64) * 64, wte.size(1), dtype=dtype)
        head[len(weight) :] = 0
        for rows, out in zip(weight.split(8192), head[: len(weight)].split(8192), strict=True):
            torch.sub(rows, centre, out=out)  # in chunks, as a CPU makes an fp32 temporary
        return head

    def prepare_for_inference(self, precision: str, vocabulary: Sequence[int] = ()) -> None:
        """Cast the matrices once, instead of in every call. The model cannot train afterwards.

        Given a `vocabulary`, `scorer` scores only its tokens. Any token can still be an input.
        """
        self.eval().requires_grad_(False)
        self.vocabulary, wte = list(vocabulary), self.wte.weight
        with autocast(wte.device, precision):
            self.fixed_head = self.head(wte[self.vocabulary] if self.vocabulary else wte)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.to(self.fixed_head.dtype)

    @classmethod
    def from_pretrained(cls, name: str | Path = "gpt2", dropout: float = 0.1) -> GPT2:
        """Load a size ("gpt2", "distilgpt2", "gpt2-xl"...), a hub repository or a directory."""
        with torch.device("meta"):  # shapes only: skip the random initialisation
            model = cls(load_config(name, dropout))
        load_weights(model, name)
        return model.eval()


def embedding(count: int, width: int, bound: float) -> nn.Embedding:
    """Return a table of `count` vectors, initialised uniformly from -bound to bound."""
    weight = torch.empty(count, width).uniform_(-bound, bound)
    return nn.Embedding.from_pretrained(weight, freeze=False)


# ---- Speed-ups. None changes the result, and each is tested against its plain version. ----

IGNORE_INDEX = -100  # a target with a loss of 0, as in torch's cross_entropy
TOP_LOGIT = 14  # roughly the best token's logit under the centred head
CENTRING_TOKENS = 1000  # the head is centred on the mean of this many of the most frequent tokens


@dataclass
class Packing:
    """The indices of N tokens in a padded (B, T) batch, so linear layers can skip the padding."""

    indices: Tensor  # (N,) each token's row * T + position
    B: int
    T: int

    def pad(self, x: Tensor) -> Tensor:
        """Map (N, ...) to (B, T, ...), with zeros as padding."""
        grid = x.new_zeros(self.B * self.T, *x.shape[1:])
        return grid.index_copy_(0, self.indices, x).unflatten(0, (self.B, self.T))

    def unpad(self, x: Tensor) -> Tensor:
        """Map (B, T, ...) to (N, ...)."""
        return x.flatten(0, 1).index_select(0, self.indices)


class KVCache:
    """The keys and values of earlier positions, so that decoding computes each position once.

    Pass the whole prompt first, then one token per call. To drop finished sentences, set `rows`
    to the indices of the unfinished ones.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.rows: Tensor | slice = slice(None)
        self.start = self.end = 0
        self.layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def advance(self, count: int) -> int:
        """Reserve `count` more positions, and return the first."""
        if self.end and count > 1:
            raise ValueError(f"after its prompt, a KVCache takes 1 token per call, got {count}")
        if self.end + count > self.capacity:
            raise ValueError(
                f"{self.end + count} positions exceed KVCache capacity {self.capacity}"
            )
        self.start, self.end = self.end, self.end + count
        return self.start

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values (B, H, T, D/H), and return all of them."""
        if layer not in self.layers:
            shape = k.size(0), k.size(1), self.capacity, k.size(3)
            self.layers[layer] = k.new_empty(shape), v.new_empty(shape)
        keys, values = self.layers[layer]
        keys[self.rows, :, self.start : self.end] = k
        values[self.rows, :, self.start : self.end] = v
        k, v = keys[:, :, : self.end], values[:, :, : self.end]
        if isinstance(self.rows, slice):
            return k, v
        return k.index_select(0, self.rows), v.index_select(0, self.rows)


class HeadLoss(torch.autograd.Function):
    """The output layer and cross-entropy fused, with one (N, V) tensor instead of four."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, wte: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        hidden = hidden.to(head.dtype)
        p = hidden @ head.T
        p[:, len(wte) :] = -math.inf  # the head's zero rows are not tokens
        p = torch.softmax(p, 1, out=p if p.is_cpu else torch.empty_like(p))
        p_target = p[:, : len(wte)].gather(1, targets[:, None])  # raises on an invalid target
        p.scatter_(1, targets[:, None], p_target - 1)  # d loss / d logits = softmax - one-hot
        ctx.save_for_backward(hidden, head, p)
        ctx.V = len(wte)
        return -p_target[:, 0].float().clamp(min=1e-37).log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, head, d_logits = ctx.saved_tensors
        d_hidden = (d_logits @ head) * grad[:, None]
        d_wte = None
        if ctx.needs_input_grad[1]:
            d_wte = (d_logits.T @ (hidden * grad[:, None]).to(head.dtype))[: ctx.V]
        return d_hidden, d_wte, None, None


class Dropout(nn.Dropout):
    """Dropout that splits each random 64-bit integer into four, as a CPU's generator is slow."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        bits = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
        keep = draws >= round(self.p * 2**16) - 2**15
        return input * keep.view(torch.uint8).to(input.dtype) / (1 - self.p)


# ---- Devices and precision ----

PRECISIONS = ("auto", "bf16", "fp32")


def select_device(name: str = "auto") -> torch.device:
    """Return the device `name`. "auto" is a usable GPU if there is one, and otherwise the CPU."""
    names = ["cpu"]
    if gpu := torch.accelerator.current_accelerator(check_available=True):
        numbered = [f"{gpu.type}:{n}" for n in range(torch.accelerator.device_count())]
        names = [gpu.type, *numbered, "cpu"]
    if name not in ("auto", *names):
        raise OSError(f"device must be one of {', '.join(names)} on this machine, got {name!r}")
    return torch.device(names[0] if name == "auto" else name)


def select_precision(device: torch.device, name: str = "auto") -> str:
    """Return the precision `name`. "auto" is bf16 where the hardware has instructions for it."""
    if name not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, got {name!r}")
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    return "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"


def cpu_has_bf16() -> bool:
    """Whether the CPU has bf16 instructions, and torch's kernels (oneDNN) may use them."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    if re.fullmatch(r"SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?", limit.upper()):
        return False
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return has_instructions and torch.backends.mkldnn.is_available()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return a context in which matrix products run in `precision`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


# ---- Files: the hub, its cache, weights and the tokenizer. An invalid one raises OSError. ----

END_OF_TEXT = "<|endoftext|>"
SIZES = {size: f"openai-community/{size}" for size in ("gpt2", "gpt2-medium", "gpt2-large")}
SIZES |= {"gpt2-xl": "openai-community/gpt2-xl", "distilgpt2": "distilbert/distilgpt2"}
DOWNLOAD_TIMEOUT = 60  # a download's socket timeout, in seconds
# transformers' GPT-2 has these options in config.json. Only these values are implemented here.
SUPPORTED_CONFIG: dict[str, tuple[object, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),  # all the tanh form
    "tie_word_embeddings": (True,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "is_causal": (True,),
}
CONFIG_ALIASES = {  # that transformers accepts for the sizes
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def fetch_file(name: str | Path, file: str) -> Path:
    """Return the path of a model's `file`: in its directory, or downloaded to the hub's cache."""
    with suppress(FileNotFoundError, NotADirectoryError):  # a PermissionError propagates
        (Path(name) / "config.json").stat()
        return Path(name) / file
    repo = SIZES.get(str(name), str(name))
    if str(name) not in SIZES and Path(name).exists():
        raise OSError(f"model {name} is on the disk, but is not a directory with a config.json")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo):
        raise OSError(
            f"model {name} is not a directory with a config.json, a hub repository (owner/name), "
            f"or one of {', '.join(SIZES)}"
        )
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(os.path.expandvars(os.path.expanduser(env("HF_HUB_CACHE") or Path(home, "hub"))))
    directories = [cache / f"models--{alias.replace('/', '--')}" for alias in (repo, str(name))]
    for directory in directories:
        ref = directory / "refs" / "main"
        if ref.is_file() and (directory / "snapshots" / ref.read_text().strip() / file).is_file():
            return directory / "snapshots" / ref.read_text().strip() / file
    path = directories[0] / "snapshots" / "main" / file
    if not path.is_file():
        if env("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
            raise FileNotFoundError(
                f"{file} of {repo} is not in {cache}, and HF_HUB_OFFLINE is set"
            )
        endpoint = env("HF_ENDPOINT") or "https://huggingface.co"
        download_file(f"{endpoint.rstrip('/')}/{repo}/resolve/main/{file}", path)
    # `hf cache prune` deletes a snapshot that no ref names. The ref "main" is the hub's own.
    if not (ref := directories[0] / "refs" / "uxrec").exists():
        with suppress(OSError):  # the cache may be read-only
            ref.parent.mkdir(exist_ok=True)
            ref.write_text(path.parent.name)
    return path


def download_file(url: str, path: Path) -> None:
    """Download `url` to a temporary file, and rename it to `path` once it is validated."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with (
            urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response,
            partial.open("wb") as file,
        ):
            size = int(response.headers.get("Content-Length", 0))
            print(f"downloading {url}", file=sys.stderr)
            while chunk := response.read(max(size // 10 + 1, 1 << 22)):
                file.write(chunk)
                print(f"  {file.tell() / 1e6:.1f} of {size / 1e6:.1f} MB", file=sys.stderr)
        # Both formats are self-delimiting, so parsing detects a truncated file.
        (read_json if path.suffix == ".json" else read_safetensors)(partial)
        partial.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        error_type = FileNotFoundError if getattr(error, "code", 0) == 404 else OSError
        raise error_type(f"could not download {url}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise OSError(f"{path} is truncated or is not JSON") from error


def load_config(name: str | Path, dropout: float = 0.1) -> Config:
    saved = read_json(path := fetch_file(name, "config.json"))
    if not isinstance(saved, dict):
        raise OSError(f"{path} does not describe a GPT-2 model")
    for key, values in SUPPORTED_CONFIG.items():
        if saved.get(key, values[0]) not in values:
            raise OSError(f"{path}: {key} is {saved[key]!r}; only {values[0]!r} is implemented")
    saved |= {key: saved[alias] for alias, key in CONFIG_ALIASES.items() if alias in saved}
    saved["dropout"] = dropout
    return Config(**{key: saved[key] for key in Config.__dataclass_fields__ if key in saved})


def load_weights(model: GPT2, name: str | Path) -> None:
    try:
        tensors = read_safetensors(path := fetch_file(name, "model.safetensors"))
    except FileNotFoundError as error:
        raise OSError(
            f"model {name} has no model.safetensors ({error}). Only that one file is read, "
            "not shards or .bin files: transformers' save_pretrained writes it"
        ) from error
    saved = {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()}
    state = {}
    for key, expected in model.state_dict().items():
        tensor = saved.get(key, torch.empty(0))
        if key.startswith("h.") and tensor.dim() == 2:
            tensor = tensor.T  # published as (in, out); nn.Linear keeps (out, in)
        if tensor.shape != expected.shape:
            raise OSError(f"{path}: {key} is missing, or its shape does not match config.json")
        state[key] = tensor.float().contiguous()
    if "lm_head.weight" in saved and not saved["lm_head.weight"].equal(saved["wte.weight"]):
        raise OSError(f"{path}: lm_head.weight is not wte.weight; only a tied head is read")
    model.load_state_dict(state, assign=True)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format is an 8-byte length, a JSON header of that length, then the tensors' bytes."""
    dtypes = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    tensors = {}
    try:
        with path.open("rb") as file:
            base = 8 + int.from_bytes(file.read(8), "little")
            size = path.stat().st_size
            for key, entry in json.loads(file.read(min(base, size) - 8)).items():
                if entry.get("dtype") in dtypes:
                    start, end = entry["data_offsets"]
                    if not 0 <= start <= end <= size - base:
                        raise ValueError(f"the data of {key} is outside the file")
                    raw = torch.empty(end - start, dtype=torch.uint8)
                    file.seek(base + start)
                    file.readinto(raw.numpy().data)
                    tensors[key] = raw.view(dtypes[entry["dtype"]]).view(entry["shape"])
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise OSError(f"{path} is truncated or is not a safetensors file") from error
    return tensors


def load_tokenizer(name: str | Path = "gpt2") -> tiktoken.Encoding:
    """Load the tokenizer of a size, a hub repository or a directory."""
    try:
        vocab = read_json(path := fetch_file(name, "vocab.json"))
    except OSError as vocab_error:  # transformers 5 saves the vocabulary only inside tokenizer.json
        try:
            vocab = read_json(path := fetch_file(name, "tokenizer.json"))["model"]["vocab"]
        except OSError, KeyError, TypeError:
            raise vocab_error from None
    # The files encode a printable byte as itself, and the others as chr(256), chr(257)...
    unprintable = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    to_byte = {256 + n: byte for n, byte in enumerate(unprintable)}
    if not isinstance(vocab, dict) or END_OF_TEXT not in vocab:
        raise OSError(f"{path} is not a GPT-2 vocabulary: it has no {END_OF_TEXT}")
    if str(name) not in SIZES:
        check_tokenizer(name, vocab)
    tokens = sorted(vocab, key=vocab.__getitem__)
    return make_tokenizer([token.translate(to_byte) for token in tokens])


def check_tokenizer(name: str | Path, vocab: dict[str, int]) -> None:
    """Raise OSError for a tokenizer that would differ from `make_tokenizer`'s."""

    def read_optional_json(file: str) -> dict[str, Any]:
        try:
            contents = read_json(path := fetch_file(name, file))
        except OSError as error:
            if isinstance(error, FileNotFoundError) or isinstance(error.__cause__, URLError):
                return {}  # it is absent, or the hub cannot be reached
            raise
        if not isinstance(contents, dict):
            raise OSError(f"{path} does not hold a JSON object")
        return contents

    config, tokenizer_json = (
        read_optional_json("tokenizer_config.json"),
        read_optional_json("tokenizer.json"),
    )
    if any(
        part.get("add_prefix_space") for part in (config, tokenizer_json.get("pre_tokenizer") or {})
    ):
        raise OSError(f"the tokenizer of {name} has add_prefix_space, which is not implemented")
    entries = [
        *config.get("added_tokens_decoder", {}).values(),
        *tokenizer_json.get("added_tokens", []),
    ]
    added = {entry["content"] for entry in entries} | set(read_optional_json("added_tokens.json"))
    if extra_tokens := sorted(added - {END_OF_TEXT}):
        raise OSError(
            f"the tokenizer of {name} has added_tokens, such as {extra_tokens[0]!r}: remove them"
        )
    if len(vocab) != (size := load_config(name).vocab_size):
        raise OSError(f"the tokenizer of {name} has {len(vocab)} tokens, but vocab_size is {size}")


def make_tokenizer(tokens: list[str]) -> tiktoken.Encoding:
    """Build a byte-pair tokenizer from `tokens`, which have one character per byte.

    GPT-2 numbers its tokens in the order of their merges, so merges.txt is not needed.
    """
    return tiktoken.Encoding(
        "gpt2",
        pat_str=r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
        mergeable_ranks={t.encode("latin-1"): n for n, t in enumerate(tokens) if t != END_OF_TEXT},
        special_tokens={END_OF_TEXT: tokens.index(END_OF_TEXT)},
    )


def decode(tokenizer: tiktoken.Encoding, tokens: Sequence[int] | Tensor) -> str:
    """Return `tokens` as text. A character that is truncated between two tokens is omitted."""
    ids = tokens.tolist() if isinstance(tokens, Tensor) else tokens
    return tokenizer.decode(ids, errors="ignore").strip()


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2, greedily.")
    parser.add_argument("text")
    parser.add_argument("--model", default="gpt2", help="a size, a hub repository or a directory")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add")
    args = parser.parse_args()
    try:
        model, tokenizer = GPT2.from_pretrained(args.model), load_tokenizer(args.model)
        ids = new_ids = tokenizer.encode_ordinary(args.text) or [tokenizer.eot_token]
        cache = KVCache(model.config.n_positions)
        with torch.no_grad():
            for _ in range(args.tokens):
                new_ids = [int(model(torch.tensor([new_ids]), cache)[0, -1].argmax())]
                ids = ids + new_ids
        print(tokenizer.decode(ids), flush=True)
    except BrokenPipeError:
        os._exit(141)  # SIGPIPE's status; a normal exit would flush stdout again
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
