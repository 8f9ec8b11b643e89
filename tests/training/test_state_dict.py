"""state_dict and load_state_dict on the shards."""

import copy
import io

import pytest
import torch
from oracle import Twins, assert_same, assert_shard_of, batch_loss
from ranks import on_ranks
from toys import MIXED, Stack, dictated


def sharded_stack(rank, world):
    return Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)


def assert_state_is(state, wholes):
    assert list(state) == list(wholes)
    for name, whole in wholes.items():
        assert_shard_of(state[name], whole, name)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


@on_ranks(1, 2, 4)
def test_the_state_dict_holds_master_shards_under_the_plain_names(rank, world):
    twins = sharded_stack(rank, world)
    assert_state_is(twins.model.state_dict(), twins.oracle.model.state_dict())
    twins.train()
    assert_state_is(twins.model.state_dict(), twins.oracle.model.state_dict())


@on_ranks(2)
def test_the_state_dict_holds_shards_while_units_are_whole(rank, world):
    twins = sharded_stack(rank, world)
    twins.model.unshard()
    twins.model.first.unshard()
    assert_state_is(twins.model.state_dict(), twins.oracle.model.state_dict())
    twins.train()


@on_ranks(2)
@pytest.mark.parametrize("assign", [False, True], ids=["copy", "assign"])
@pytest.mark.parametrize("moment", ["before_first_use", "after_training", "while_whole"])
def test_training_goes_on_from_a_loaded_state(rank, world, assign, moment):
    source = sharded_stack(rank, world)
    source.train(steps=2)
    twins = sharded_stack(rank, world)
    if moment != "before_first_use":
        twins.train(steps=1)
    if moment == "while_whole":
        twins.model.unshard()
        twins.model.first.unshard()
    twins.model.load_state_dict(copy.deepcopy(source.model.state_dict()), assign=assign)
    twins.oracle.model.load_state_dict(source.oracle.model.state_dict())
    twins.shards = dict(twins.model.named_parameters())
    twins.train(steps=2)


@on_ranks(2)
def test_a_state_dict_kept_as_a_backup_survives_assigning_another(rank, world):
    twins = sharded_stack(rank, world)
    twins.train(steps=1)
    backup, wholes = twins.model.state_dict(), twins.oracle.model.state_dict()
    for model in twins.model, twins.oracle.model:
        model.load_state_dict({k: v / 2 for k, v in model.state_dict().items()}, assign=True)
    twins.shards = dict(twins.model.named_parameters())
    twins.train()
    assert_state_is(backup, wholes)


@on_ranks(3)
def test_a_run_resumed_from_torch_save_gives_the_same_bits(rank, world):
    def start():
        model = sharded_stack(rank, world).model
        return model, torch.optim.AdamW(model.parameters(), lr=0.01)

    def train(model, optimizer, indices):
        for index in indices:
            batch_loss(model, rank, index).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [p.detach().to_local() for p in model.parameters()]

    original, resumed = start(), start()
    train(*original, range(2))
    for part, fresh in zip(original, resumed, strict=True):
        fresh.load_state_dict(torch.load(saved(part.state_dict()), weights_only=False))
    assert_same(train(*resumed, range(2, 4)), train(*original, range(2, 4)), "shards")


@on_ranks(2)
def test_saving_one_shard_does_not_write_its_neighbours(rank, world):
    model = Twins(dictated((256, 256), *[torch.float32] * 4), rank, world).shard("").model
    model.unshard()
    shard = model.state_dict()["1.weight"].to_local()
    assert len(saved(shard).getvalue()) < 1.1 * shard.nbytes
