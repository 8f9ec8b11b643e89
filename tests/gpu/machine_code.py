"""Reads a cubin for what decides the speed of a kernel that only streams through memory.

    python tests/gpu/machine_code.py nvdisasm kernels.cubin

The hardware does not look for dependencies. The compiler gives each load one of six scoreboards,
and each later instruction a mask of those that it must wait for. So the loads in flight are those
issued since the last such wait. The fields are at the same bits from sm_75 to sm_120.
"""

import dataclasses
import re
import subprocess
import sys

THREADS = 256  # FSDPC_CUDA_THREADS
# An SM of sm_80, sm_90 or sm_100.
SM_THREADS, SM_REGISTERS, REGISTER_GRAIN = 2048, 65536, 8

INSTRUCTION = re.compile(
    r"/\*[0-9a-f]{4,}\*/ +(?:@!?\w+ +)?([\w.]+).*/\* 0x\w{16} \*/\s+/\* (0x\w{16}) \*/"
)


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    sets: int  # scoreboards, as a mask
    awaits: int

    def moves(self, kind):
        """The bytes that a thread loads ("LDG") or stores ("STG") in global memory."""
        if not self.opcode.startswith(kind):
            return 0
        bits = re.search(r"\.[US]?(8|16|64|128|256)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4


@dataclasses.dataclass(frozen=True)
class Kernel:
    registers: int
    code: list[Instruction]

    @property
    def threads_per_sm(self):
        allotted = -(-self.registers // REGISTER_GRAIN) * REGISTER_GRAIN
        return min(SM_THREADS, SM_REGISTERS // allotted // THREADS * THREADS)

    @property
    def uses_the_stack(self):
        return any(each.opcode.startswith(("LDL", "STL")) for each in self.code)

    def bursts(self):
        """For each series of loads with no wait for any of them between, their places."""
        places, pending = [], 0
        for place, each in enumerate(self.code):
            if places and (each.awaits & pending or each.moves("STG")):
                yield places
                places, pending = [], 0
            if each.moves("LDG"):
                places.append(place)
                pending |= each.sets

    def main_loop(self):
        """From the largest burst to the last store before the next load, with every branch."""
        burst = max(self.bursts(), key=lambda at: sum(self.code[i].moves("LDG") for i in at))
        end = burst[-1]
        for place in range(end + 1, len(self.code)):
            if self.code[place].moves("LDG"):
                break
            if self.code[place].moves("STG"):
                end = place
        return self.code[burst[0] : end + 1]


def accesses(code, kind):
    return [each.moves(kind) for each in code if each.moves(kind)]


def disassemble(nvdisasm, cubin):
    """The kernels, by name."""
    text = subprocess.check_output([nvdisasm, "--print-instruction-encoding", cubin], text=True)
    counts = dict(
        re.findall(r"EIATTR_REGCOUNT\b.*?index@\((\w+)\).*?\.word\s+(0x\w+)", text, re.DOTALL)
    )
    kernels = {}
    for name, body in re.findall(r"^\.text\.(\w+):(.*?)(?=^\s*\.section|\Z)", text, re.S | re.M):
        code = []
        for opcode, upper_half in INSTRUCTION.findall(body):
            control = int(upper_half, 16) >> 41
            code.append(Instruction(opcode, 1 << (control >> 5 & 7) & 63, control >> 11 & 63))
        kernels[name] = Kernel(int(counts[name], 16), code)
    return kernels


if __name__ == "__main__":
    for name, kernel in sorted(disassemble(*sys.argv[1:]).items()):
        loop = kernel.main_loop()
        print(
            f"{name:26} {kernel.registers} registers, {kernel.threads_per_sm} threads,",
            f"{len(loop)} instructions, loads {accesses(loop, 'LDG')},",
            f"stores {accesses(loop, 'STG')}" + ", stack" * kernel.uses_the_stack,
        )
