"""The paper's method as its peers run it, on transformers: the baseline that bench.py times.

Every sentence is padded to the batch's longest, the logits of every position are kept, and Adam
is torch's default. It holds the same weights as our model, so the tests also compare the two.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import uxrec


class Peer(nn.Module):
    def __init__(self, model: uxrec.UXRec) -> None:
        super().__init__()
        our_config, self.eos = model.lm.config, model.eos
        config = transformers.GPT2Config(
            vocab_size=our_config.vocab_size,
            n_positions=our_config.n_positions,
            n_embd=our_config.n_embd,
            n_layer=our_config.n_layer,
            n_head=our_config.n_head,
            resid_pdrop=our_config.dropout,
            embd_pdrop=our_config.dropout,
            attn_pdrop=our_config.dropout,
            bos_token_id=self.eos,
            eos_token_id=self.eos,
        )
        self.lm = transformers.GPT2LMHeadModel(config)
        state = model.lm.state_dict()
        self.lm.transformer.load_state_dict(
            {k: v.T if k.startswith("h.") and v.dim() == 2 else v for k, v in state.items()}
        )
        self.users, self.items, self.weighting = map(
            copy.deepcopy, (model.users, model.items, model.weighting)
        )

    def embed(self, prompt: Tensor, tokens: Tensor) -> Tensor:
        """Concatenate [u, i] (B, 2, D), BOS and the tokens' embeddings; (B, 3 + T, D)."""
        text = self.lm.transformer.wte(F.pad(tokens, (1, 0), value=self.eos))
        return torch.cat((prompt.to(text.dtype), text), 1)

    def forward(self, batch: uxrec.Batch) -> uxrec.Losses:
        prompt = torch.stack((self.users(batch.users), self.items(batch.items)), 1)
        x = self.embed(prompt, batch.targets[:, :-1])
        mask = F.pad(~batch.get_padding_mask(), (2, 0), value=True)
        logits = self.lm(inputs_embeds=x, attention_mask=mask, use_cache=False).logits
        labels = F.pad(
            batch.targets.masked_fill(batch.get_padding_mask(), -100), (2, 0), value=-100
        )
        nll = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        text = (nll.view_as(labels).sum(1) / batch.lengths).mean()
        losses = text, F.mse_loss((x[:, 0] * x[:, 1]).sum(1), batch.ratings)
        return uxrec.Losses(
            self.weighting(*losses), torch.stack(losses), nll.view_as(labels).sum(1)
        )

    @torch.no_grad()
    def generate(self, prompt: Tensor, *processors: Any) -> list[list[int]]:
        """transformers' greedy `generate`, with its KV cache and our stopping rule."""
        x = self.embed(prompt, prompt.new_zeros(len(prompt), 0, dtype=torch.long))
        output_tokens = self.lm.generate(
            inputs_embeds=x,
            attention_mask=x.new_ones(x.shape[:2], dtype=torch.long),
            max_new_tokens=uxrec.MAX_TOKENS,
            do_sample=False,
            logits_processor=transformers.LogitsProcessorList(processors),
            pad_token_id=self.eos,
        )
        return [[token for token in row if token != self.eos] for row in output_tokens.tolist()]
