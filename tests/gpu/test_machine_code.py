"""The kernels' machine code against what an H100 needs to run at the speed of its memory.

No test needs a card. test_cuda_build.py says where NVIDIA's tools come from.
"""

import re

import pytest
from machine_code import accesses, disassemble
from test_cuda_build import ROOT, nvidia, run, with_extension

# 3 TB/s over 132 SMs, for the 600 ns that a load takes. A thread also spends time with nothing in
# flight, so the kernels must have twice that.
NEEDED_IN_FLIGHT = 14_000
# An SM issues 128 threads' instructions in each cycle, at 1.7 GHz.
INSTRUCTIONS_PER_BYTE = 132 * 128 * 1.7e9 / 3e12

WIDTHS = {"BYTE": 1, "F64": 8, "F32": 4, "BF16": 2, "F16": 2}


def listed(role):
    table = (ROOT / "cuda/table.h").read_text().replace("\\\n", "")
    entries = re.findall(r"X\((.*?)\)", re.search(rf"{role.upper()}_KERNELS\(X\)(.*)", table)[1])
    return ["_".join([role, *entry.split(", ")]) for entry in entries]


TYPED = [name for role in ("pack", "sum", "adamw") for name in listed(role) if "ANY" not in name]


def compiled(source, architecture, folder):
    nvcc, nvdisasm, cubin = nvidia("bin/nvcc"), nvidia("bin/nvdisasm"), folder / "kernels.cubin"
    run(
        nvcc, "--cubin", "--std=c++17", "--fmad=false", f"-arch={architecture}", source, "-o", cubin
    )
    return disassemble(nvdisasm, cubin)


def compiled_by_nvrtc(folder):
    nvrtc, nvdisasm = nvidia("lib*/libnvrtc.so.1[23]"), nvidia("bin/nvdisasm")
    code = "open(sys.argv[2], 'wb').write(_C.nvrtc_compile(sys.argv[1], 90)[0])"
    with_extension(code, nvrtc, folder / "kernels.cubin")
    return disassemble(nvdisasm, folder / "kernels.cubin")


def faults_of(name, kernel):
    """What would keep a kernel of TYPED from the speed of the memory."""
    role, *types = name.split("_")
    # For AdamW these are the parameter and a moment, and the gradient is between them.
    source, result = WIDTHS[types[0]], WIDTHS[types[-1]]
    # An element's bytes: loaded and stored always, and loaded only to accumulate, or for AMSGrad.
    read, written, optional = {
        "pack": (source, result, 0),
        "sum": (source, result, result),
        "adamw": (source + WIDTHS[types[1]] + 2 * result, source + 2 * result, result),
    }[role]
    loop = kernel.main_loop()
    loads, stores = accesses(loop, "LDG"), accesses(loop, "STG")
    elements = sum(loads) / (read + optional)
    in_flight = elements * read * kernel.threads_per_sm
    # Every branch counts, though a thread takes only some.
    load_on_the_cores = len(loop) / (elements * (read + written) * INSTRUCTIONS_PER_BYTE)
    # To widen, a thread loads what it will store in one piece. AdamW stores it back, too.
    pieces = {16, min(16, 16 * source // result)}
    checks = {
        f"{kernel.registers} registers": kernel.registers <= (80 if "F64" in types else 64),
        f"loads of {loads} bytes": set(loads) <= pieces,
        f"stores of {stores} bytes": set(stores) == (pieces if role == "adamw" else {16}),
        f"{in_flight:.0f} bytes in flight": in_flight >= 2 * NEEDED_IN_FLIGHT,
        f"{len(loop)} instructions for {elements} elements": load_on_the_cores < 1,
    }
    return [f"{name}: {what}" for what, holds in checks.items() if not holds]


@pytest.mark.parametrize(
    "target",
    ["sm_90", *(pytest.param(t, marks=pytest.mark.slow) for t in ("nvrtc", "sm_80", "sm_100"))],
)
def test_the_kernels_keep_the_memory_busy(target, tmp_path):
    if target == "nvrtc":
        kernels = compiled_by_nvrtc(tmp_path)
    else:
        kernels = compiled(ROOT / "cuda/kernels.cu", target, tmp_path)
    assert {"sum_BF16_F32_F32", "pack_F32_BF16", "adamw_BF16_BF16_BF16"} <= set(TYPED)
    assert "pack_BYTE_BYTE" in TYPED
    faults = [fault for name in TYPED for fault in faults_of(name, kernels[f"fsdpc_{name}"])]
    faults += [f"{name}: uses the stack" for name, k in kernels.items() if k.uses_the_stack]
    # Such a load is for memory that the kernel never writes, and a sum may be in place.
    faults += [
        f"{name}: loads through the read-only cache"
        for name, kernel in kernels.items()
        if any(each.moves("LDG") and "CONSTANT" in each.opcode for each in kernel.code)
    ]
    assert faults == []


def test_the_reader_tells_slow_code_from_fast(tmp_path):
    source = tmp_path / "copies.cu"
    source.write_text("""
        #define COPY(name, Word) extern "C" __global__ void name(Word *to, Word *from, int n)
        #define EACH for (int d = 0, i = threadIdx.x; d < 4; d++, i += 256)
        COPY(fast, int4) { int4 held[4]; EACH held[d] = from[i]; EACH to[i] = held[d]; }
        COPY(narrow, int2) { int2 held[4]; EACH held[d] = from[i]; EACH to[i] = held[d]; }
        COPY(chained, int4) {
            int4 held[4];
            EACH n = (held[d] = from[i + n]).x;
            EACH to[i] = held[d];
        }
        COPY(spilled, int) {
            int held[99];
            for (int i = 0; i < n; i++) held[i] = from[i];
            *to = held[*to];
        }
    """)
    kernels = compiled(source, "sm_90", tmp_path)
    assert faults_of("pack_BYTE_BYTE", kernels["fast"]) == []
    assert "pack_BYTE_BYTE: loads of [8, 8, 8, 8] bytes" in faults_of(
        "pack_BYTE_BYTE", kernels["narrow"]
    )
    assert [len(burst) for burst in kernels["fast"].bursts()] == [4]
    assert [len(burst) for burst in kernels["chained"].bursts()] == [1, 1, 1, 1]
    assert [name for name, kernel in kernels.items() if kernel.uses_the_stack] == ["spilled"]
