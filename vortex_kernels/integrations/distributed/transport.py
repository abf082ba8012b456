"""Moves tensors between ranks. Where the back end cannot, they go by way of the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

Shape = Sequence[int]


class Transport:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self._group, self._device = group, device
        # Such as "cpu:gloo,cuda:nccl". `get_backend` says "undefined" where none was named.
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        gpu = device if device.type == "cuda" else torch.device("cuda")
        # All ranks must take one back end for the numbers, whatever each was given as tensors.
        self._numbers_wire = torch.device("cpu") if "cpu" in backends else gpu
        direct = device.type == "cuda" and backends.get("cuda") == "nccl"
        self._wire = device if direct else self._numbers_wire

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Each rank's numbers. Without a back end for the CPU, this waits for the GPU."""
        own = torch.tensor(numbers, dtype=torch.int64, device=self._numbers_wire)
        everyones = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(everyones, own, group=self._group)
        return torch.stack(everyones).tolist()

    def exchange(self, flat: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """An all-to-all of runs of rows, with a gradient."""
        return _Exchange.apply(flat, self, sent, received)

    def pass_on(self, tensor: torch.Tensor, arriving: Shape) -> Callable[[], torch.Tensor]:
        """Starts to send to the next rank, and returns what waits for the previous one's tensor."""
        sent = tensor.to(self._wire).contiguous()
        received = sent.new_empty(arriving)
        steps = [
            dist.P2POp(step, x, group=self._group, group_peer=(self.rank + offset) % self.ranks)
            for step, x, offset in ((dist.isend, sent, 1), (dist.irecv, received, -1))
            if x.numel()
        ]
        pending = dist.batch_isend_irecv(steps) if steps else []

        def wait() -> torch.Tensor:
            for work in pending:
                work.wait()
            steps.clear()  # They kept the sent tensor alive.
            return received.to(self._device)

        return wait

    def _all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        source = rows.to(self._wire).contiguous()
        target = source.new_empty((sum(received), *rows.shape[1:]))
        if math.prod(rows.shape[1:]):
            dist.all_to_all_single(target, source, received, sent, group=self._group)
        return target.to(self._device)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, transport: Transport, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        ctx.way_back = transport, received, sent
        return transport._all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Exchange.apply(gradients[0], *ctx.way_back), None, None, None
