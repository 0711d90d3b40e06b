"""Data parallelism under torchrun: each process takes a shard of every batch."""

import os
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import gpt2
import uxrec
from data import InputError
from train import ForwardFunction


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def init_process_group(device: torch.device) -> tuple[torch.device, int]:
    """Join torchrun's processes. Return this one's device, of the type of `device`, and rank."""
    if device.type not in ("cpu", "cuda"):  # a Mac has one GPU, and gloo cannot reduce on it
        raise InputError(f"torchrun cannot train on {device.type}: use python, or --device cpu")
    if device.type == "cuda":
        device = gpt2.select_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        has_nccl = device.type == "cuda" and dist.is_nccl_available()  # Windows has none
        dist.init_process_group("nccl" if has_nccl else "gloo")
    return device, dist.get_rank()


def shard_rows(rows: np.ndarray, rank: int, world_size: int) -> tuple[np.ndarray, float]:
    """Return this rank's rows of a batch, and the factor that weights their mean loss correctly.

    A rank with no row must still take part in the step, so it gets one with a factor of 0.
    """
    shard = rows[rank::world_size]
    return shard if len(shard) else rows[:1], len(shard) * world_size / len(rows)


class ShardedModel:
    """The model under DDP, which averages the gradients of each rank's loss times `loss_scale`."""

    def __init__(
        self, model: nn.Module, wrap: Callable[[ForwardFunction], ForwardFunction]
    ) -> None:
        self.model = wrap(nn.parallel.DistributedDataParallel(model, forward_sync_buffers=False))
        self.loss_scale = 1.0

    def __call__(self, batch: uxrec.Batch) -> uxrec.Losses:
        losses = self.model(batch)
        return losses._replace(total=self.loss_scale * losses.total)

    def reduce_losses(self, task_losses: Tensor) -> Tensor:
        """Return the whole batch's mean losses, from this rank's."""
        scaled = self.loss_scale * task_losses
        dist.all_reduce(scaled)
        return scaled / dist.get_world_size()


def broadcast_from_rank_0[T](value: T) -> T:
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]
