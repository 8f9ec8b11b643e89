"""Compare the CPU kernels with memcpy and with torch's operators, on one thread.

    python -m benchmarks.kernels

Figures are GB/s: the bytes that the operation must read and write, over its time, the call from
Python included. The size is that of one fp32 operand.
"""

import argparse
import ctypes

import torch

import fsdpc
from benchmarks.sizes import LARGEST, size_label, sizes
from fsdpc._check.timing import Operation, median_seconds
from fsdpc._compat.devices import open_device
from fsdpc._table import table


def operations(count: int) -> dict[str, tuple[int, Operation]]:
    """For each, the bytes that it moves per element."""
    device = open_device(torch.device("cpu"))
    source, target = torch.randn(count), torch.zeros(count)
    first, second = source.bfloat16(), source.bfloat16()
    addresses = target.data_ptr(), source.data_ptr()

    def torch_mean() -> None:
        target.copy_(first).add_(second).div_(2)

    def stepper(kind: type[torch.optim.AdamW]) -> Operation:
        param = source.clone()
        param.grad = source
        return kind([param], fused=True).step

    return {
        "memcpy": (8, lambda: ctypes.memmove(*addresses, 4 * count)),
        "cast to bf16": (6, lambda: device.convert(first, source)),
        "torch's cast": (6, lambda: first.copy_(source)),
        "mean of two": (8, lambda: device.sum(target, (first, second), "float32", 2, False)),
        "torch's mean": (8, torch_mean),
        "AdamW": (28, stepper(fsdpc.optim.AdamW)),
        "torch's AdamW": (28, stepper(torch.optim.AdamW)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--largest", type=int, default=LARGEST, help="size in bytes")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = [["Size", *operations(1)]]
    for nbytes in sizes(args.largest):
        count = nbytes // 4
        cases = operations(count)
        calls = {name: call for name, (_, call) in cases.items()}
        seconds = median_seconds(calls, repeats=min(200, max(1, (32 << 20) // nbytes)))
        rates = [width * count / seconds[name] / 1e9 for name, (width, _) in cases.items()]
        rows.append([size_label(nbytes), *(f"{rate:.1f}" for rate in rates)])
    print(f"GB/s of the {open_device(torch.device('cpu')).name} kernels, on one thread\n")
    print(table(rows))


if __name__ == "__main__":
    main()
