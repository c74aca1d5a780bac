"""Finds the main loop in a cubin's machine code."""

import re
from dataclasses import dataclass

from tilepipe.targets.gpu.toolchain import cuobjdump

_LINE = re.compile(r"/\*(?P<address>[0-9a-f]{4,})\*/\s+(?P<text>[^;]+);")


@dataclass(frozen=True)
class Loop:
    instructions: list[str]

    def count(self, opcodes):
        """Instructions whose opcode matches, leaving out fillers that never run."""
        pattern = re.compile(rf"(@!?U?P\d\s+)?({opcodes})\b")
        return sum(bool(pattern.match(text)) for text in self.instructions)

    @property
    def products(self):
        return self.count("HG?MMA")

    @property
    def spills(self):
        return self.count("LDL|STL")

    @property
    def synchronous_loads(self):
        return self.count("LDG")


def main_loop(cubin, opcodes="HG?MMA"):
    """The smallest loop that holds one of `opcodes`."""
    code = {int(m["address"], 16): m["text"] for m in _LINE.finditer(cuobjdump(cubin, "-sass"))}
    loops = []
    for end, text in code.items():
        if (jump := re.search(r"\bBRA\b.*?(0x[0-9a-f]+)", text)) and int(jump[1], 16) < end:
            loop = Loop([code[at] for at in code if int(jump[1], 16) <= at <= end])
            # A barrier's retry code sits after the exit and jumps back; that is no loop.
            if loop.count(opcodes) and not loop.count("EXIT"):
                loops.append(loop)
    return min(loops, key=lambda loop: len(loop.instructions))
