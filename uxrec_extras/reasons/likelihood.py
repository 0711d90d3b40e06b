"""The log-probabilities of many sentences, computing each shared prefix only once.

An item's sentences share their prompt, and many share a prefix such as "the acting is". A token's
hidden state depends only on its prefix, so those rows can share it.
Shapes: B batch, P prompt length, T positions, N distinct prefixes, V vocabulary.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import gpt2
import uxrec

BATCH_SIZE = 64


@dataclass
class PrefixTree(gpt2.Packing):
    """A packing in which one of the N tokens can fill its position in several rows."""

    sources: Tensor  # (B * T,) each position's index into the N tokens; arbitrary on padding

    def pad(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sources).unflatten(0, (self.B, self.T))


def make_prefix_tree(rows: np.ndarray, is_token: np.ndarray, device: torch.device) -> PrefixTree:
    """Build the tree of `rows` (B, T), which must be sorted. `is_token` is False on padding."""
    is_new = is_token.copy()
    is_new[1:] &= np.logical_or.accumulate(rows[1:] != rows[:-1], 1)
    node_indices = np.where(is_new, is_new.cumsum().reshape(is_new.shape) - 1, 0)
    sources = np.maximum.accumulate(node_indices, 0).ravel()  # the node of the last row to differ
    packed_count = math.ceil(is_new.sum() / 64) * 64  # rounded up, so that few shapes occur
    indices = np.argsort(~is_new.ravel(), kind="stable")[:packed_count]
    B, T = rows.shape
    return PrefixTree(
        torch.tensor(indices, device=device), B, T, torch.tensor(sources, device=device)
    )


def get_prompt_length(model: uxrec.UXRec) -> int:
    ids = torch.zeros(1, dtype=torch.long, device=model.lm.wte.weight.device)
    return model.prompt(ids, ids).size(1)


@torch.no_grad()
def compute_log_probabilities(
    model: uxrec.UXRec, users: np.ndarray, items: np.ndarray, tokens: np.ndarray
) -> np.ndarray:
    """Map `tokens` (B, T), padded with EOS, to (B,). The softmax is over `lm.vocabulary`."""
    bos = np.full(len(users), model.eos)
    rows, log_p = np.column_stack((users, items, bos, tokens, bos)), np.zeros(len(users))
    order = np.lexsort(rows.T[::-1])
    for start in range(0, len(rows), BATCH_SIZE):
        batch_rows = order[start : start + BATCH_SIZE]
        log_p[batch_rows] = score_sorted_rows(model, rows[batch_rows])
    return log_p


def score_sorted_rows(model: uxrec.UXRec, rows: np.ndarray) -> np.ndarray:
    """Each row is a user, an item, BOS, tokens, and EOS to the end."""
    lm, device = model.lm, model.lm.wte.weight.device
    lengths = (rows[:, 2:] != model.eos).sum(1) + 1  # of the targets, with EOS
    ids = torch.tensor(rows[:, : 2 + lengths.max()], device=device)
    prompt, targets = model.prompt(ids[:, 0], ids[:, 1]), rows[:, 3 : 3 + lengths.max()]
    P, x = prompt.size(1), torch.cat((prompt, lm.wte(ids[:, 2:])), 1)  # x is (B, P + T, D)
    # Any prompt vector may depend on both IDs, so only rows of the same pair share a prefix.
    pair_keys = rows[:, :1] * (rows[:, 1].max() + 1) + rows[:, 1:2]
    keys = np.column_stack((pair_keys.repeat(P, 1), rows[:, 2 : 2 + lengths.max()]))
    is_token = np.arange(keys.shape[1]) < P + lengths[:, None]
    tree = make_prefix_tree(keys, is_token, device)
    states = lm.hidden(tree.unpad(x), tree)
    log_z = lm.scorer(len(states))(states).log_softmax(1, dtype=torch.float32)  # (N, V)
    columns = np.searchsorted(lm.vocabulary, targets) if lm.vocabulary else targets
    target_nodes = tree.sources.view(tree.B, tree.T)[:, P:]
    token_log_p = log_z[target_nodes, torch.tensor(columns, device=device)].cpu().numpy()
    return token_log_p.sum(1, where=is_token[:, P:])
