"""The baselines of the paper's section IV-B, in train.py's loop and with uxrec's decoding.

Each follows its public implementation (github.com/lileipisces). docs/results.md lists where they
differ from it. compare.py runs them.

Shapes: B batch, T positions, D width.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import gpt2
import train
import uxrec
from uxrec_extras.runs.extended import ExtendedRun

VOCABULARY_SIZE = 20_000  # the most frequent tokens of the training set
EOS, UNKNOWN = 0, 1  # in a baseline's own vocabulary


def make_linear(in_features: int, out_features: int, bound: float = 0.1) -> nn.Linear:
    """Uniform weights and a zero bias. With torch's default, NRT's gradients would vanish."""
    layer = nn.Linear(in_features, out_features)
    nn.init.uniform_(layer.weight, -bound, bound)
    nn.init.zeros_(layer.bias)
    return layer


def run_recurrent(layer: nn.RNNBase, x: Tensor, state: Tensor) -> Tensor:
    """Run an LSTM or a GRU from `state` (B, D), in fp32: CUDA's autocast would use fp16."""
    state = state.float()[None].contiguous()
    with gpt2.autocast(x.device, "fp32"):
        initial = (state, torch.zeros_like(state)) if isinstance(layer, nn.LSTM) else state
        return layer(x.float(), initial)[0]


class Baseline(nn.Module):
    """What the three models without GPT-2 share. A subclass defines `hidden`, and maybe `rate`."""

    published_settings: dict[str, Any]
    max_gradient_norm = math.inf
    word_bound = 0.1  # of the word table's and the head's initial weights

    def __init__(self, run: train.Run, id_width: int, word_width: int, width: int) -> None:
        super().__init__()
        eos, tokens = run.tokenized.eos, run.tokenized.tokens[run.parts["train"]]
        counts = np.bincount(tokens.ravel(), minlength=eos + 1)
        counts[eos] = 0
        size = min(VOCABULARY_SIZE, np.count_nonzero(counts))
        frequent = np.argsort(-counts, kind="stable")[:size]
        self.to_token = nn.Buffer(torch.tensor([eos, eos, *frequent]))
        self.to_word = nn.Buffer(torch.full((run.checkpoint.tokenizer.n_vocab,), UNKNOWN))
        self.to_word[frequent], self.to_word[eos] = torch.arange(2, 2 + size), EOS
        self.users = gpt2.embedding(len(run.dataset.user_ids), id_width, 0.1)
        self.items = gpt2.embedding(len(run.dataset.item_ids), id_width, 0.1)
        self.words = gpt2.embedding(len(self.to_token), word_width, self.word_bound)
        self.head = make_linear(width, len(self.to_token), self.word_bound)
        self.weighting = uxrec.UncertaintyLoss(2, "fixed", (1, run.settings.rating_weight))

    def hidden(self, users: Tensor, items: Tensor, words: Tensor) -> Tensor:
        """Map BOS and the words so far (B, T) to states (B, T, D)."""
        raise NotImplementedError

    def rate(self, users: Tensor, items: Tensor) -> Tensor:
        """A model with no rating task predicts 0, which compare.py does not show."""
        return torch.zeros(len(users), device=users.device)

    def embed_pairs(self, users: Tensor, items: Tensor) -> Tensor:
        return torch.cat((self.users(users), self.items(items)), 1)

    def forward(self, batch: uxrec.Batch) -> uxrec.Losses:
        batch = batch._replace(targets=self.to_word[batch.targets])
        packing = gpt2.Packing(batch.packed_indices, *batch.targets.shape)
        hidden = packing.unpad(self.hidden(batch.users, batch.items, batch.inputs(EOS)))
        targets = packing.unpad(batch.targets)
        nll = F.cross_entropy(self.head(hidden).float(), targets, reduction="none")
        nll = packing.pad(nll).masked_fill(batch.get_padding_mask(), 0).sum(1)
        rating = F.mse_loss(self.rate(batch.users, batch.items), batch.ratings)
        losses = nll.sum() / batch.lengths.sum(), rating
        return uxrec.Losses(self.weighting(*losses), torch.stack(losses), nll)

    def prepare_for_inference(self, *_: object) -> None:
        self.eval().requires_grad_(False)

    def generate(self, users: Tensor, items: Tensor, *_: object, **__: object) -> list[list[int]]:
        def step(rows: np.ndarray, output_words: np.ndarray) -> Tensor:
            words = F.pad(users.new_tensor(output_words), (1, 0), value=EOS)
            scores = self.head(self.hidden(users[rows], items[rows], words)[:, -1])
            scores[:, UNKNOWN] = -math.inf
            return scores

        tokens = self.to_token.cpu().numpy()
        return [tokens[sentence].tolist() for sentence in uxrec.greedy(step, len(users), EOS)]


class Att2Seq(Baseline):
    """The two IDs initialise an LSTM. The public implementation has no attention or rating."""

    published_settings = dict(lr=1e-4, batch_size=50, rating_weight=0.0)
    max_gradient_norm, word_bound = 5.0, 0.08

    def __init__(self, run: train.Run, width: int = 512) -> None:
        super().__init__(run, 64, width, width)
        self.encoder = nn.Linear(2 * 64, 2 * width)
        # Two modules, as cuDNN would rebuild its own dropout's state whenever a step is seeded.
        self.lstms = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(2))
        self.dropout = gpt2.Dropout(0.2)

    def hidden(self, users: Tensor, items: Tensor, words: Tensor) -> Tensor:
        first, second = self.encoder(self.embed_pairs(users, items)).tanh().chunk(2, 1)
        x = run_recurrent(self.lstms[0], self.words(words), first)
        return run_recurrent(self.lstms[1], self.dropout(x), second)


class NRT(Baseline):
    """An MLP predicts the rating; the two IDs and that rating initialise a GRU."""

    published_settings = dict(lr=1e-4, batch_size=200, rating_weight=1.0)

    def __init__(self, run: train.Run, width: int = 400) -> None:
        super().__init__(run, 300, 300, width)
        catalog = run.checkpoint.catalog
        self.lowest, self.highest = int(catalog.lowest), int(catalog.highest)
        layers = [make_linear(2 * 300, width), *(make_linear(width, width) for _ in range(4))]
        sigmoid_layers = (nn.Sequential(layer, nn.Sigmoid()) for layer in layers)
        self.rating_head = nn.Sequential(*sigmoid_layers, make_linear(width, 1))
        self.encoder = make_linear(2 * 300 + self.highest - self.lowest + 1, width)
        self.gru = nn.GRU(300, width, batch_first=True)

    def rate(self, users: Tensor, items: Tensor) -> Tensor:
        with gpt2.autocast(users.device, "fp32"):  # bf16 would round 3.995 up to four stars
            return self.rating_head(self.embed_pairs(users, items))[:, 0]

    def hidden(self, users: Tensor, items: Tensor, words: Tensor) -> Tensor:
        stars = self.rate(users, items).clamp(self.lowest, self.highest).long() - self.lowest
        one_hot = F.one_hot(stars, self.highest - self.lowest + 1)
        state = self.encoder(torch.cat((self.embed_pairs(users, items), one_hot), 1)).tanh()
        return run_recurrent(self.gru, self.words(words), state)


class PETER(Baseline):
    """A small transformer on [u, i, words]. Position u rates; position i predicts the words."""

    published_settings = dict(lr=1.0, batch_size=128, rating_weight=0.1)
    max_gradient_norm = 1.0

    def __init__(self, run: train.Run, width: int = 512) -> None:
        super().__init__(run, width, width, width)
        layer = nn.TransformerEncoderLayer(width, 2, 4 * width, 0.2, batch_first=True)
        self.dropout = layer.dropout = layer.dropout1 = layer.dropout2 = gpt2.Dropout(0.2)  # faster
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        layers = make_linear(width, width), nn.Sigmoid(), make_linear(width, 1)
        self.rating_head = nn.Sequential(*layers)
        wavelengths = 1e4 ** (torch.arange(0, width, 2) / width)
        angles = torch.arange(3 + uxrec.MAX_TOKENS)[:, None] / wavelengths
        self.positions = nn.Buffer(torch.stack((angles.sin(), angles.cos()), 2).flatten(1))

    def encode(self, users: Tensor, items: Tensor, words: Tensor | None = None) -> Tensor:
        """Return states (B, 2 + T, D). The first two attend to no word, so `words` is optional."""
        x = torch.stack((self.users(users), self.items(items)), 1)
        if words is not None:
            x = torch.cat((x, self.words(words)), 1)
        T = x.size(1)
        is_masked = torch.ones(T, T, dtype=torch.bool, device=x.device).triu(1)
        is_masked[:1, 1:2].fill_(False)  # causal, except that the user attends to the item
        x = self.dropout(x * math.sqrt(x.size(2)) + self.positions[:T])
        with sdpa_kernel(SDPBackend.MATH):  # cuDNN would plan each of decoding's shapes
            return self.encoder(x, is_masked, is_causal=False)

    def hidden(self, users: Tensor, items: Tensor, words: Tensor) -> Tensor:
        return self.encode(users, items, words)[:, 2:]

    def rate(self, users: Tensor, items: Tensor) -> Tensor:
        state = self.encode(users, items)[:, 0]
        with gpt2.autocast(users.device, "fp32"):
            return self.rating_head(state.float())[:, 0]

    def forward(self, batch: uxrec.Batch) -> uxrec.Losses:
        losses, words = super().forward(batch), self.to_word[batch.targets]
        log_p = self.head(self.encode(batch.users, batch.items)[:, 1]).log_softmax(1)
        bag_nll = -log_p.gather(1, words).masked_fill(batch.get_padding_mask(), 0)  # with one EOS
        return losses._replace(total=losses.total + bag_nll.sum() / batch.lengths.sum())


class BaselineRun(ExtendedRun):
    """Trains `model_class`, whose constructor also takes `model_options`."""

    def __init__(
        self, settings: train.Settings, model_class: type[Baseline], **model_options: int
    ) -> None:
        self.model_class, self.model_options = model_class, model_options
        super().__init__(settings)
        self.source = train.hash_source("experiments/baselines.py")

    def make_model(self) -> Baseline:
        self.tokenized.tasks = "text", "rating"  # even if uxrec.TASKS has been edited
        return self.model_class(self, **self.model_options)

    def find_id_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        return [self.model.users.weight], [self.model.items.weight]

    def make_optimizer(self) -> torch.optim.Optimizer:
        optimizer_class = torch.optim.SGD if self.model_class is PETER else torch.optim.Adam
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        group = {"params": parameters, "peak_lr": self.settings.lr}
        optimizer, max_norm = optimizer_class([group], fused=True), self.model.max_gradient_norm

        def clip_gradients(*_: object) -> None:
            nn.utils.clip_grad_norm_(parameters, max_norm)

        optimizer.register_step_pre_hook(clip_gradients)
        return optimizer

    def count_unimproved_epochs(self) -> int:
        losses = [entry["loss"] for entry in self.history.epochs]
        return sum(loss >= min(losses[:index]) for index, loss in enumerate(losses) if index)

    def get_lr_scale(self) -> float:
        """PETER's rate is divided by 4 after each epoch without improvement."""
        return 0.25 ** self.count_unimproved_epochs() if self.model_class is PETER else 1.0

    def should_stop(self) -> bool:
        """An improvement does not reset the early-stopping counter, as in their code."""
        return self.count_unimproved_epochs() >= self.settings.patience or super().should_stop()

    def predict_test_set(self) -> train.HeldOut:
        """Omit the ranking and the intervals, which are uxrec's and not the baseline's."""
        return train.Run.predict_test_set(self)


class PromptTuningRun(ExtendedRun):
    """Sequential PEPLER's first stage, under --freeze-lm.

    Its implementation resizes the token embeddings after freezing GPT-2, so they train too.
    """

    def __init__(self, settings: train.Settings) -> None:
        super().__init__(settings)
        self.source = train.hash_source("experiments/baselines.py")

    def make_model(self) -> uxrec.UXRec:
        model = super().make_model()
        model.lm.wte.requires_grad_(not self.settings.freeze_embeddings)
        return model
