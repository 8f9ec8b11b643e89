"""The sizes at which small operations are timed."""

SMALLEST, LARGEST = 4 << 10, 256 << 20


def sizes(largest: int) -> list[int]:
    return [SMALLEST << shift for shift in range(0, 40, 2) if SMALLEST << shift <= largest]


def size_label(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes >= 1 << 20 else f"{nbytes >> 10} KiB"
