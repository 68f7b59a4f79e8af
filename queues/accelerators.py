"""The kinds of accelerator that a job can reserve: one table, read by pools, quotas and launchers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Accelerator:
    resource: str | None
    """The extended resource that counts cards."""
    device: str
    """What torch trains on."""
    hidden: tuple[tuple[str, str], ...] = ()
    """Environment that keeps the host's cards from a pod that reserved none."""

    def requests(self, cards: int) -> dict[str, int]:
        """The extended resources of a pod, or a quota, of `cards` cards."""
        return {self.resource: cards} if self.resource else {}


ACCELERATORS = {
    # CUDA images ask for every card of the host, and NVIDIA's runtime obliges unless the device plugin says otherwise.
    "nvidia": Accelerator("nvidia.com/gpu", "cuda", hidden=(("NVIDIA_VISIBLE_DEVICES", "void"),)),
    "none": Accelerator(None, "cpu"),
}
CARD_RESOURCES = frozenset(kind.resource for kind in ACCELERATORS.values() if kind.resource)


@dataclass(frozen=True)
class Card:
    """The GPU that each worker would get."""

    name: str
    memory_gib: float
    bf16: bool
