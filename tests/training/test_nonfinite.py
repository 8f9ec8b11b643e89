"""One rank's NaN or infinity reaches every rank, so that all of them skip the same steps."""

import itertools
import math

import pytest
import torch
from oracle import assert_shard_of
from ranks import on_ranks
from torch import nn
from toys import MIXED

from fsdpc import fully_shard


@pytest.mark.parametrize("norm_type", [2.0, math.inf])
@on_ranks(3)
def test_one_ranks_nan_or_infinity_reaches_every_clipped_norm(rank, world, norm_type):
    for rows, foreach in (3, False), (2, True), (2, False):  # two rows leave a shard empty
        model = fully_shard(nn.Linear(2, rows), mp_policy=MIXED)
        for bad, row in itertools.product([math.nan, math.inf, -math.inf], range(rows)):
            gradient = torch.ones(rows)
            gradient[row] = bad if rank == 1 else 1
            model.zero_grad()
            model(torch.ones(2)).float().backward(gradient)
            with pytest.raises(RuntimeError, match="non-finite"):
                nn.utils.clip_grad_norm_(model.parameters(), 1, norm_type, True, foreach)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1, norm_type, foreach=foreach)
            assert math.isnan(norm.item()) if math.isnan(bad) else norm.item() == math.inf


@on_ranks(3)
def test_every_rank_clips_by_the_largest_entry_of_any_shard(rank, world):
    model = fully_shard(nn.Linear(2, 2))
    model(torch.ones(2)).backward(gradient := torch.tensor([1.0, -4.0]))
    gradients = (param.grad for param in model.parameters())
    assert nn.utils.get_total_norm(gradients, math.inf).item() == 4
    assert nn.utils.clip_grad_norm_(model.parameters(), 2, "inf").item() == 4
    assert_shard_of(model.bias.grad, gradient / 2, tolerance=1e-6)  # torch adds 1e-6 to the norm
    assert nn.utils.get_total_norm([gradient], norm_type=math.inf).item() == 4
