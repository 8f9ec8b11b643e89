"""Give each rank a card, also where there are more ranks than cards."""

import os
import socket

import torch


def take_card(rank: int, world: int, only_host: bool = True) -> torch.device:
    """Make a card the current one for `rank` of this host's `world`, before anything uses NCCL."""
    cards = torch.cuda.device_count()
    if world > cards:
        # NCCL refuses two ranks on one card of one host, so each rank poses as a host of its own.
        os.environ.update(
            NCCL_HOSTID=f"{socket.gethostname()}-rank{rank}",
            NCCL_NET="Socket",
            NCCL_NVLS_ENABLE="0",
            NCCL_MNNVL_ENABLE="0",
        )
        if only_host:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    device = torch.device("cuda", rank % cards)
    torch.cuda.set_device(device)
    return device
