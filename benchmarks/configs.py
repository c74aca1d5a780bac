"""The f16 matmuls that every benchmark uses."""

import itertools
from typing import NamedTuple


class Config(NamedTuple):
    tile: tuple[int, int, int]
    depth: int
    warps: int
    """For the peer. tilepipe chooses the same number by itself."""

    def __str__(self):
        return f"{'x'.join(map(str, self.tile))}, depth {self.depth}"

    @property
    def constants(self):
        return dict(zip(("bm", "bn", "bk"), self.tile), depth=self.depth)


CONFIGS = [Config((128, 128, 32), 4, 4), Config((128, 256, 64), 3, 8)]
GOAL = 1.1
"""The most instructions that a main loop may have for each of the peer's."""
TARGETS = {80: "nvidia/nvidia-a100", 90: "nvidia/nvidia-h100"}


def print_table(heading, rows):
    for row in itertools.chain([heading, ["---"] * len(heading)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
