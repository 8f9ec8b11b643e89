"""When parameters are whole and when they are shards."""

import pytest
import torch
from oracle import BF16, Twins, assert_same, batch, batch_loss
from parts import lists_shards
from ranks import on_ranks
from toys import MIXED, Stack, gathered_units

EVERY_UNIT = set(Stack.UNITS)


def stack(rank, world, **options):
    """A Stack with a unit per block. The options apply to the blocks, not to the root."""
    twins = Twins(Stack, rank, world).shard("first", "second", mp_policy=MIXED, **options)
    return twins.shard("", mp_policy=MIXED)


def gathered_after_forward(twins):
    """Train for two steps, and return the units that were whole between forward and backward."""
    found = []

    def loss(model, rank, index):
        value = batch_loss(model, rank, index)
        if model is twins.model:
            found.append(gathered_units(twins))
        return value

    twins.train(loss, steps=2)
    assert found[0] == found[1]
    assert not gathered_units(twins)
    return found[0]


def assert_evaluates_like_the_oracle(twins):
    x = batch(twins.rank, 0)
    with torch.no_grad():
        assert_same(twins.model(x), twins.oracle.replica(twins.rank)(x), "output")


@on_ranks(2, 3)
@pytest.mark.parametrize(
    ("setting", "want"),
    [(None, {""}), (True, {""}), (False, EVERY_UNIT), (1, EVERY_UNIT), ("world", {""})],
    ids=["None", "True", "False", "1", "group_size"],
)
def test_reshard_after_forward_decides_which_blocks_stay_whole(rank, world, setting, want):
    twins = stack(rank, world, reshard_after_forward=world if setting == "world" else setting)
    assert gathered_after_forward(twins) == want


@on_ranks(1)
@pytest.mark.parametrize(
    ("setting", "want"), [(True, {""}), (False, EVERY_UNIT)], ids=["on", "off"]
)
def test_reshard_after_forward_holds_for_a_single_rank(rank, world, setting, want):
    assert gathered_after_forward(stack(rank, world, reshard_after_forward=setting)) == want


@on_ranks(2)
def test_the_root_reshards_after_forward_when_told_to(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, reshard_after_forward=True)
    assert gathered_after_forward(twins) == set()


@on_ranks(2)
def test_a_block_is_whole_only_while_it_runs(rank, world):
    twins = stack(rank, world)
    found = []
    for layer in twins.model.first[0], twins.model.second[0], twins.model.head:
        layer.register_forward_hook(lambda *_: found.append(gathered_units(twins)))
    twins.backward()
    assert found == [{"", "first"}, {"", "second"}, {""}]


@on_ranks(2)
def test_set_reshard_after_forward_changes_the_setting_between_steps(rank, world):
    twins = stack(rank, world)
    twins.model.set_reshard_after_forward(False)
    assert gathered_after_forward(twins) == EVERY_UNIT
    twins.model.first.set_reshard_after_forward(True)
    assert gathered_after_forward(twins) == {"second", ""}
    twins.model.set_reshard_after_forward(True, recurse=False)
    assert gathered_after_forward(twins) == {"second"}
    twins.model.set_reshard_after_forward(True)
    assert gathered_after_forward(twins) == set()


@on_ranks(1, 2)
@pytest.mark.parametrize(
    ("recurse", "want"), [(True, EVERY_UNIT), (False, {""})], ids=["all", "root"]
)
def test_set_reshard_after_backward_keeps_parameters_whole(rank, world, recurse, want):
    twins = stack(rank, world)
    twins.model.set_reshard_after_backward(False, recurse=recurse)
    twins.backward()
    assert gathered_units(twins) == want
    twins.model.set_reshard_after_backward(True)
    twins.backward()
    assert not gathered_units(twins)


@on_ranks(1, 3)
def test_unshard_and_reshard_act_on_one_unit_and_may_be_repeated(rank, world):
    twins = stack(rank, world)
    for unit, layer in ("second", "second.0"), ("", "head"):
        module, name = twins.model.get_submodule(unit), f"{layer}.weight"
        for _ in range(2):
            assert module.unshard() is None
            assert gathered_units(twins) == {unit}
            want = twins.oracle.model.get_parameter(name).to(BF16)
            assert_same(twins.model.get_parameter(name), want, name)
        for _ in range(2):
            module.reshard()
            assert twins.model.get_parameter(name) is twins.shards[name]
    twins.train()


@on_ranks(2)
def test_an_asynchronous_unshard_is_complete_after_wait(rank, world):
    twins = stack(rank, world)
    twins.model.unshard(async_op=True).wait()
    assert_same(twins.model.head.weight, twins.oracle.model.head.weight.to(BF16))
    twins.model.first.unshard(async_op=True)  # forward waits for it
    twins.train()


@on_ranks(2)
def test_reshard_between_forward_and_backward_is_undone_for_backward(rank, world):
    twins = stack(rank, world, reshard_after_forward=False)

    def loss(model, rank, index):
        value = batch_loss(model, rank, index)
        if model is twins.model:
            for unit in Stack.UNITS:
                model.get_submodule(unit).reshard()
            assert not gathered_units(twins)
        return value

    twins.train(loss)


@on_ranks(2)
def test_reshard_makes_a_write_to_the_shards_visible(rank, world):
    twins = stack(rank, world)
    twins.model.unshard()
    with torch.no_grad():
        twins.shards["head.weight"].mul_(2)
        twins.oracle.model.head.weight.mul_(2)
    twins.model.reshard()
    twins.backward()


@on_ranks(1, 2)
def test_an_optimizer_step_drops_parameters_that_were_kept_whole(rank, world):
    twins = stack(rank, world, reshard_after_forward=False)
    twins.model.set_reshard_after_backward(False)
    twins.train()
    assert_evaluates_like_the_oracle(twins)


@on_ranks(1, 2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_without_a_graph_leaves_only_the_root_gathered(rank, world, mode):
    twins = stack(rank, world)
    for _ in range(2):
        with mode():
            assert_evaluates_like_the_oracle(twins)
        assert gathered_units(twins) == {""} and lists_shards(twins.model)
        twins.train(steps=1)


@on_ranks(2)
def test_a_layer_of_the_root_can_be_called_after_evaluation(rank, world):
    twins = stack(rank, world)
    assert_evaluates_like_the_oracle(twins)
    x = batch(rank, 1, dtype=BF16)
    with torch.no_grad():
        assert_same(twins.model.head(x), twins.oracle.replica(rank).head(x))
    twins.train()
