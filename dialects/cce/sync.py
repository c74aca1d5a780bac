"""The ops that order pipes and cores, and those that tell a core which one it is."""

from __future__ import annotations

from xdsl.dialects.builtin import I64, IndexType, IntegerAttr, StringAttr, i64
from xdsl.ir import SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    opt_operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from tilepipe.dialects.cce.hardware import CORES, CROSS_IDS, EVENT_IDS, PIPES, core_of_pair

ALL = "ALL"


class SyncOp(IRDLOperation):
    @property
    def on_core(self) -> str:
        raise NotImplementedError


def _check_choice(what: str, given: StringAttr, choices: tuple[str, ...]) -> None:
    if given.data not in choices:
        raise VerifyException(f"{given} is not a {what}; choose from {', '.join(choices)}")


class FlagOp(SyncOp):
    """An op on the one-bit flag `id + slot` of an ordered pair of pipes."""

    source = prop_def(StringAttr)
    target = prop_def(StringAttr)
    id = prop_def(IntegerAttr[I64])
    slot = opt_operand_def(IndexType)

    assembly_format = "$source `->` $target `id` $id (`+` $slot^)? attr-dict"

    def __init__(self, source: str, target: str, id: int, slot: SSAValue | None = None) -> None:
        pipes = {"source": StringAttr(source), "target": StringAttr(target)}
        super().__init__(operands=[slot], properties={**pipes, "id": IntegerAttr(id, i64)})

    @property
    def on_core(self) -> str:
        return core_of_pair(self.source.data, self.target.data) or ""

    def verify_(self) -> None:
        for pipe in (self.source, self.target):
            _check_choice("pipe", pipe, PIPES)
        if not self.on_core:
            raise VerifyException(
                f"no core has a flag from {self.source.data} to {self.target.data}; order one "
                "pipe with cce.barrier, and two cores with cce.cross_set and cce.cross_wait"
            )
        if not 0 <= self.id.value.data < EVENT_IDS:
            raise VerifyException(f"a flag's id goes from 0 to {EVENT_IDS - 1}")


@irdl_op_definition
class SetFlagOp(FlagOp):
    """Raises the flag once the source pipe has finished its earlier work. It must be down."""

    name = "cce.set_flag"


@irdl_op_definition
class WaitFlagOp(FlagOp):
    """Stalls the target pipe until the flag is up, and lowers it."""

    name = "cce.wait_flag"


@irdl_op_definition
class BarrierOp(SyncOp):
    """A pipe, or "ALL", finishes its earlier work before it starts more. Without one, the ops on
    a pipe start in order but may overlap."""

    name = "cce.barrier"

    core = prop_def(StringAttr)
    pipe = prop_def(StringAttr)

    assembly_format = "$pipe `on` $core attr-dict"

    def __init__(self, core: str, pipe: str) -> None:
        super().__init__(properties={"core": StringAttr(core), "pipe": StringAttr(pipe)})

    @property
    def on_core(self) -> str:
        return self.core.data

    def verify_(self) -> None:
        _check_choice("core", self.core, CORES)
        _check_choice("pipe with a barrier", self.pipe, (*PIPES[1:], ALL))


class CrossOp(SyncOp):
    """An op of `core` on a counter that it shares with its partner. `pipe` is the one that sets."""

    core = prop_def(StringAttr)
    pipe = prop_def(StringAttr)
    id = prop_def(IntegerAttr[I64])

    assembly_format = "$pipe `id` $id `on` $core attr-dict"

    def __init__(self, core: str, pipe: str, id: int) -> None:
        names = {"core": StringAttr(core), "pipe": StringAttr(pipe)}
        super().__init__(properties={**names, "id": IntegerAttr(id, i64)})

    @property
    def on_core(self) -> str:
        return self.core.data

    def verify_(self) -> None:
        _check_choice("core", self.core, CORES)
        _check_choice("pipe", self.pipe, PIPES)
        if not 0 <= self.id.value.data < CROSS_IDS:
            raise VerifyException(f"the id of a flag between cores goes from 0 to {CROSS_IDS - 1}")


@irdl_op_definition
class CrossSetOp(CrossOp):
    """Signals the other core once the pipe has finished its earlier work."""

    name = "cce.cross_set"


@irdl_op_definition
class CrossWaitOp(CrossOp):
    """Issues nothing more, on any pipe, until the other core has signalled."""

    name = "cce.cross_wait"


class _CoreQueryOp(IRDLOperation):
    result = result_def(IndexType)

    traits = traits_def(Pure())
    assembly_format = "attr-dict"

    def __init__(self) -> None:
        super().__init__(result_types=[IndexType()])


@irdl_op_definition
class CoreIdOp(_CoreQueryOp):
    """The number of this core, which a cube core shares with its vector partner."""

    name = "cce.core_id"


@irdl_op_definition
class CoreCountOp(_CoreQueryOp):
    """How many cores, or pairs of them, run the function."""

    name = "cce.core_count"
