"""The Python is thin: what one more unit adds to a steady step, counted in calls."""

import collections
import gc
import os
import sys

import pytest
import torch
from ranks import on_ranks
from torch import nn

import fsdpc

PACKAGE = os.path.dirname(fsdpc.__file__)


def calls_in_a_step(units):
    blocks = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(units)]
    model = nn.Sequential(nn.Linear(8, 8), *blocks)
    for module in *blocks, model:
        fsdpc.fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    calls = collections.Counter()

    def count(frame, event, function):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls["python"] += 1
        elif event == "c_call":
            owner = getattr(function, "__self__", None)
            homes = {kind.__module__ for kind in type(owner).__mro__}
            calls["c"] += "fsdpc._C" in homes or owner is fsdpc._C

    for is_steady in False, False, False, True:
        sys.setprofile(count if is_steady else None)
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        sys.setprofile(None)
    return calls


@pytest.mark.backends("shm", "shm-overlap")
@on_ranks(2)
def test_a_unit_costs_few_calls_with_or_without_prefetching(rank, world):
    gc.disable()  # or the first model's end would be counted
    added = calls_in_a_step(10) - calls_in_a_step(2)
    assert 0 < added["python"] / 8 <= 24
    assert added["c"] / 8 == 4
