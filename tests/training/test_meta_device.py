"""Building on the meta device, sharding, and only then giving the shards memory and values."""

import warnings

import pytest
import torch
from language import LanguageModel, next_token_loss, shard
from oracle import Twins, assert_same, shard_of
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import MIXED

import fsdpc

LAYOUTS = {
    "tie-in-root": LanguageModel.UNITS,
    "tie-across-units": ("embedding", "blocks.0", "blocks.1", "head", ""),
    "tie-from-unit-to-root": ("embedding", "blocks.0", ""),
}


def meta_twins(rank, world, units):
    twins = Twins(LanguageModel, rank, world)
    with torch.device("meta"):
        twins.model = LanguageModel()
    twins.shard(*units, mp_policy=MIXED)
    assert all(p.is_meta for p in twins.model.parameters())
    return twins


def fill_in_place(model, wholes, rank, world):
    model.to_empty(device=torch.get_default_device())
    with torch.no_grad():
        for name, p in model.named_parameters():
            p.to_local().copy_(shard_of(wholes[name], rank, world))
        model.bias.copy_(wholes["bias"])


def fill_unit_by_unit(model, wholes, rank, world):
    for module in reversed(list(model.modules())):
        module.to_empty(device=torch.get_default_device(), recurse=False)
    model.load_state_dict(wholes)


def assign_wholes(model, wholes, rank, world):
    model.load_state_dict({k: v.clone() for k, v in wholes.items()}, assign=True)


def broadcast_to_meta(model, wholes, rank, world):
    warnings.filterwarnings("ignore", "`_get_pg_default_device`|Multiple backends")  # torch's own
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state = {k: v.clone() for k, v in wholes.items()} if rank == 0 else {}
    set_model_state_dict(model, state, options=options)


def broadcast_to_empty(model, wholes, rank, world):
    model.to_empty(device=torch.get_default_device())
    broadcast_to_meta(model, wholes, rank, world)


@on_ranks(3)
@pytest.mark.parametrize(
    "fill",
    [fill_in_place, fill_unit_by_unit, assign_wholes, broadcast_to_meta, broadcast_to_empty],
)
def test_a_model_from_the_meta_device_trains_with_its_tie(rank, world, fill):
    for units in LAYOUTS.values():
        twins = meta_twins(rank, world, units)
        model = twins.model
        fill(model, twins.oracle.model.state_dict(), rank, world)
        assert model.head.weight is model.embedding.weight
        twins.shards = dict(model.named_parameters())
        twins.check_parameters()
        twins.train(next_token_loss, steps=2)


@on_ranks(2)
def test_parameters_taken_before_to_empty_are_still_the_models(rank, world):
    twins = meta_twins(rank, world, LanguageModel.UNITS)
    fill_in_place(twins.model, twins.oracle.model.state_dict(), rank, world)
    twins.train(next_token_loss, steps=2)


@on_ranks(2)
def test_a_tie_made_again_after_to_empty_holds(rank, world):
    for units in LAYOUTS.values():
        twins = meta_twins(rank, world, units)
        model = twins.model.to_empty(device=torch.get_default_device())
        model.head.weight = model.embedding.weight
        model.load_state_dict(twins.oracle.model.state_dict())
        twins.shards = dict(model.named_parameters())
        twins.train(next_token_loss, steps=2)


@on_ranks(2)
def test_assigned_shards_keep_nothing_of_the_wholes_alive(rank, world):
    for offload in fsdpc.OffloadPolicy(), fsdpc.CPUOffloadPolicy():
        with torch.device("meta"):
            model = fsdpc.fully_shard(nn.Linear(64, 64, bias=False), offload_policy=offload)
        whole = torch.randn(64, 64)
        model.load_state_dict({"weight": whole}, assign=True)
        assert model.weight.to_local().untyped_storage().nbytes() < whole.nbytes
        assert_same(model(torch.eye(64)), whole.T)


@on_ranks(2)
def test_a_forward_before_to_empty_names_the_remedy(rank, world):
    twins = meta_twins(rank, world, LanguageModel.UNITS)
    with pytest.raises(RuntimeError, match=r"embedding.weight is on meta.*to_empty\(\)"):
        next_token_loss(twins.model, rank, 0)
    fill_in_place(twins.model, twins.oracle.model.state_dict(), rank, world)
    twins.train(next_token_loss, steps=1)


class Largest(TorchDispatchMode):
    """The most bytes that any operator has returned in one real storage."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor comes back with its local tensors
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.nbytes = max(self.nbytes, tensor.untyped_storage().nbytes())
        return result


@on_ranks(4)
def test_nothing_larger_than_a_shard_is_made_before_the_first_forward(rank, world):
    with Largest() as largest:
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        shard(model, fsdpc.fully_shard, ("0", "1", ""))
        assert largest.nbytes < 64 * 4
        model.to_empty(device=torch.get_default_device())
        for p in model.parameters():
            nn.init.constant_(p, 1 / 64)
    assert 64 * 64 * 4 // world <= largest.nbytes <= (64 * 64 + 64) * 4 // world
    assert_same(model(torch.zeros(64)), torch.full((64,), 2 / 64))
