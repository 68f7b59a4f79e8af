"""The workers that train one model together."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Team:
    """One worker's place among them. The default is a worker alone, for whom nothing is a collective."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls, device: torch.device) -> "Team":
        return cls(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(device)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        """Adds up every worker's `tensor`, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum(self, value: float) -> float:
        return float(self.sum_(torch.tensor(value, dtype=torch.float32, device=self.device)))

    def most(self, value: int) -> int:
        tensor = torch.tensor(value, device=self.device)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)
