"""The meaning of `pipe` and `tile`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tilepipe.errors import RaceError
from tilepipe.sim.ir.machine import Machine, means
from tilepipe.sim.ir.memory import Job, OutOfBoundsError, View


@means("pipe.trip")
def _trip(machine: Machine, op: Any, counter: int) -> int:
    return machine.trips[op.counter]


@means("pipe.slot")
def _slot(machine: Machine, op: Any, ring: View, trip: int) -> View:
    offset = ring.offset + trip % ring.shape[0] * ring.strides[0]
    slot = View(ring.storage, offset, ring.shape[1:], ring.strides[1:])
    if op.in_range is None:
        return replace(slot, trip=trip)
    if not 0 <= trip < ring.shape[0]:
        raise OutOfBoundsError(f"slot {trip} is out of bounds in a ring of {ring.shape[0]}")
    return slot


@means("pipe.async")
def _async(machine: Machine, op: Any) -> None:
    job = Job(op, op.queue.value.data)
    machine.queues[op.queue.value.data].open.append(job)
    with machine.memory.issuing(job):
        machine.run(op.body)


@means("pipe.commit")
def _commit(machine: Machine, op: Any) -> None:
    queue = machine.queues[op.queue.value.data]
    queue.groups.append(queue.open)
    queue.open = []


@means("pipe.wait")
def _wait(machine: Machine, op: Any) -> None:
    groups = machine.queues[op.queue.value.data].groups
    while len(groups) > op.count.value.data:
        for job in groups.pop(0):
            job.retire()


@means("pipe.signal")
def _signal(machine: Machine, op: Any, cell: View) -> None:
    copies = [copy for copy in op.body.block.ops if copy.name == "tile.copy"]
    if copies and copies[0].condition is not None and not machine.values[copies[0].condition]:
        return
    barrier = machine.barriers[cell.storage, cell.offset]
    if barrier.job is not None:
        raise RaceError("this barrier is signalled again before its last phase was awaited")
    barrier.job = Job(op, barrier)
    with machine.memory.issuing(barrier.job):
        machine.run(op.body)


@means("pipe.await")
def _await(machine: Machine, op: Any, cell: View, parity: int) -> None:
    barrier = machine.barriers[cell.storage, cell.offset]
    if parity == barrier.phase:
        if barrier.job is None:
            raise RaceError("deadlock: nothing will complete the phase that this waits for")
        barrier.job.retire()
        barrier.job, barrier.phase = None, parity ^ 1


@means("pipe.sync")
def _sync(machine: Machine, op: Any) -> None:
    """A block is one thread of control here."""


@means("tile.load")
def _load(machine: Machine, op: Any, array: View, *corner: int) -> Any:
    cells, inside = array.window(corner, op.window)
    tile = np.full(
        op.window, 0 if op.fill is None else op.fill.value.data, array.storage.data.dtype
    )
    tile[inside] = machine.memory.read(array, cells[inside])
    return tile


@means("tile.store")
def _store(machine: Machine, op: Any, array: View, *operands: Any) -> None:
    *corner, tile = operands
    cells, inside = array.window(corner, op.window)
    machine.memory.write(array, cells[inside], tile[inside])


@means("tile.copy")
def _copy(machine: Machine, op: Any, array: View, *operands: Any) -> None:
    buffer = machine.values[op.buffer]
    if op.condition is not None and not machine.values[op.condition]:
        machine.memory.spoil(buffer)
        return
    tile = _load(machine, op, array, *operands[: len(op.offsets)])
    _write(machine, op, tile if op.transposed is None else tile.T, buffer)


@means("tile.read")
def _read(machine: Machine, op: Any, source: Any) -> Any:
    return machine.memory.read(source, source.cells()) if isinstance(source, View) else source


@means("tile.write")
def _write(machine: Machine, op: Any, tile: Any, buffer: View) -> None:
    machine.memory.write(buffer, buffer.cells(), tile)


@means("tile.dot")
def _dot(machine: Machine, op: Any, lhs: Any, rhs: Any, addend: Any) -> Any:
    a, b = (_read(machine, op, factor).astype(np.float32) for factor in (lhs, rhs))
    return addend + a @ b


@means("tile.accumulate")
def _accumulate(machine: Machine, op: Any, lhs: Any, rhs: Any, total: View) -> None:
    cells = total.cells()
    result = _dot(machine, op, lhs, rhs, machine.memory.read(total, cells, in_order=True))
    machine.memory.write(total, cells, result, in_order=True)


@means("tile.transpose")
def _transpose(machine: Machine, op: Any, source: Any) -> Any:
    if isinstance(source, View):
        return replace(source, shape=source.shape[::-1], strides=source.strides[::-1])
    return source.T
