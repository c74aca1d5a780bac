"""The asynchronous engines of NVIDIA's GPUs, and the queue numbers that stand for them in IR."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Operation

from tilepipe.dialects import pipe
from tilepipe.dialects.vdev import target_of


class Queue(NamedTuple):
    name: str
    number: int


CP_ASYNC = Queue("cp.async", 0)
TMA = Queue("tma", 1)
WGMMA = Queue("wgmma", 2)
TMA_STORE = Queue("tma", 3)


def is_wait_on(queue: Queue, op: Operation) -> bool:
    return isinstance(op, pipe.WaitOp) and op.queue.value.data == queue.number


def has_queue(op: Operation, queue: Queue) -> bool:
    target = target_of(op)
    return target is not None and queue.name in target.option("queues", ())
