"""Settings that put a unit's communication on torch's process group, or in the user's hands."""

import pytest
import torch
import torch.distributed as dist
from features import needs_symmetric_memory
from meshes import AllGather, ReduceScatter, assert_trains_like_fsdp2, mesh_of
from oracle import BF16, FP16, FP32, CloseTwins, Twins, batch_loss
from ranks import on_ranks
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as torchs
from toys import MIXED, Stack, dictate, dictated, rows

from fsdpc import MixedPrecisionPolicy
from fsdpc._compat import devices


@pytest.mark.slow
@pytest.mark.parametrize("asynchronous", [False, True])
@on_ranks(2, 3)
def test_custom_collectives_carry_their_units_gathers_and_reductions(rank, world, asynchronous):
    twins = CloseTwins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    twins.train(steps=1)
    gather, reduce = AllGather(asynchronous), ReduceScatter(asynchronous)
    twins.model.first.set_custom_all_gather(gather)
    twins.model.second.set_custom_reduce_scatter(reduce)
    twins.train(steps=2, microbatches=2)
    assert (len(gather.calls), len(reduce.calls)) == (8, 2)
    assert {call.input.dtype for call in reduce.calls} == {FP32}


@pytest.mark.slow
@on_ranks(4)
def test_custom_collectives_with_replicas_agree_with_fsdp2(rank, world):
    mesh = mesh_of(replicas=2, shards=2)

    def build(library):
        model = Stack()
        for module in map(model.get_submodule, Stack.UNITS):
            library.fully_shard(module, mesh=mesh)
            module.set_custom_all_gather(AllGather())
            module.set_custom_reduce_scatter(ReduceScatter())
        return model

    assert_trains_like_fsdp2(build, rank)


@on_ranks(2)
def test_a_custom_reduce_scatter_sees_nothing_but_gradients_and_zeros(rank, world):
    """One that compresses would scale by whatever lay between the parameters."""
    twins = Twins(dictated((3, 5), FP32, FP32), rank, world).shard("")
    twins.model.set_custom_reduce_scatter(reduce := ReduceScatter())
    for _ in range(3):
        for size in range(64, 4096, 64):  # leave no zeros for the allocator to find
            torch.full((size,), 255, dtype=torch.uint8)
        twins.backward(dictate(lambda *_: [torch.ones(3, 5), None]))
    for call in reduce.calls:
        assert call.input[call.input != 0].tolist() == [1.0] * 15


@pytest.mark.slow
@on_ranks(2)
def test_a_custom_reduce_scatter_keeps_the_factor_and_fp16s_range(rank, world):
    twins = Twins(dictated((4, 2), FP32), rank, world)
    twins.shard("", mp_policy=MixedPrecisionPolicy(FP16, FP16))
    twins.model.set_custom_reduce_scatter(ReduceScatter())
    twins.model.set_gradient_divide_factor(3)
    twins.oracle.expect(factor=3)
    twins.backward(dictate(lambda *_: [rows([49152.0, 3.0], FP16)]))


@pytest.mark.slow
@on_ranks(2)
def test_an_error_in_a_custom_collective_reaches_the_caller(rank, world):
    class Broken(AllGather):
        def __call__(self, **arguments):
            raise LookupError("no route")

    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    twins.model.second.set_custom_all_gather(Broken())
    with pytest.raises(LookupError, match="no route"):
        batch_loss(twins.model, rank, 0)


@on_ranks(2)
def test_ranks_that_disagree_about_custom_collectives_all_raise(rank, world):
    twins = Twins(Stack, rank, world).shard("")
    if rank:
        twins.model.set_custom_all_gather(AllGather())
    with pytest.raises(RuntimeError, match="choice of collectives"):
        batch_loss(twins.model, rank, 0)


@on_ranks(2)
def test_the_process_groups_allocator_can_be_turned_on_and_off(rank, world, monkeypatch):
    allocations, allocate = [], torchs.ProcessGroupAllocMixin.allocate

    def counting(self, size, **options):
        allocations.append(options["dtype"])
        return allocate(self, size, **options)

    monkeypatch.setattr(torchs.ProcessGroupAllocMixin, "allocate", counting)
    twins = Twins(Stack, rank, world).shard("", mp_policy=MixedPrecisionPolicy(BF16, BF16))
    for enable in True, True, False:
        allocations.clear()
        twins.model.set_allocate_memory_from_process_group_for_comm(enable)
        twins.train(steps=1)
        assert allocations == ([torch.uint8, BF16, BF16] if enable else [])

    twins.model.set_custom_all_gather(AllGather())
    with pytest.raises(ValueError, match="cannot follow a custom collective"):
        twins.model.set_allocate_memory_from_process_group_for_comm(True)


@needs_symmetric_memory
@on_ranks(2)
def test_symmetric_memory_goes_through_torchs_collectives(rank, world, monkeypatch):
    """Those are replaced here, since they need NVLink."""
    twins = Twins(Stack, rank, world).shard("")
    if torch.get_default_device().type == "cpu":
        with pytest.raises(ValueError, match="needs a CUDA mesh"):
            twins.model.set_symm_mem_for_comm()
    made = {"AllGather": AllGather(), "ReduceScatter": ReduceScatter()}
    for name, collective in made.items():
        make = {(dist.group.WORLD, "NCCL"): collective}
        monkeypatch.setattr(torchs, f"SymmMem{name}", lambda *key, make=make: make[key])
    monkeypatch.setattr(devices, "has_symmetric_memory", lambda device: True)
    twins.model.set_symm_mem_for_comm()
    twins.train(steps=2)
    assert [len(collective.calls) for collective in made.values()] == [2, 2]
    with pytest.raises(ValueError, match="cannot follow set_symm_mem_for_comm"):
        twins.model.set_allocate_memory_from_process_group_for_comm(True)


@pytest.mark.slow
@on_ranks(3)
def test_reductions_can_have_one_process_group_of_their_own(rank, world):
    twins = CloseTwins(Stack, rank, world).shard(*Stack.UNITS)
    twins.model.first.set_custom_reduce_scatter(reduce := ReduceScatter())
    twins.model.second.set_custom_reduce_scatter(reduce)
    for enable in True, False, True:
        twins.model.set_separate_reduce_scatter_group(enable)
        twins.train(steps=1)
        assert (reduce.calls[-1].group is not dist.group.WORLD) == enable
    assert len({call.group for call in reduce.calls}) == 2


class AllReduce:
    def __init__(self):
        self.calls = []

    def __call__(self, tensor, group, op, async_op=False):
        self.calls.append((tensor.dtype, dist.get_process_group_ranks(group), op))
        self.storage = tensor.untyped_storage().data_ptr()
        return dist.all_reduce(tensor, op, group, async_op)


@on_ranks(2, 4)
def test_a_custom_all_reduce_sums_over_the_replicas_of_its_unit(rank, world):
    mesh = mesh_of(replicas=2, shards=world // 2)
    twins = CloseTwins(Stack, rank, world).shard(*Stack.UNITS, mesh=mesh, mp_policy=MIXED)
    model, first, root = twins.model, AllReduce(), AllReduce()
    call = FP32, mesh["replicas"].mesh.tolist(), dist.ReduceOp.SUM
    model.first.set_custom_all_reduce(first)
    twins.train(steps=1)
    batch_loss(model, rank, 0)  # a forward that no backward follows is no obstacle
    model.reshard()
    model.set_custom_all_reduce(root)
    model.set_gradient_divide_factor(3)
    twins.oracle.expect("", factor=3)
    twins.train(steps=1, microbatches=2)
    assert (first.calls, root.calls) == ([call] * 2, [call])

    model.set_requires_all_reduce(False)
    twins.oracle.expect(sync=False)
    twins.backward()
    assert len(root.calls) == 1
    with pytest.raises(RuntimeError, match="between steps"):
        model.set_custom_all_reduce(None)
    twins.set_sync(True)
    twins.train(steps=1)
    model.set_custom_all_reduce(None)
    for each in model, twins.oracle.model:
        each.first[0].requires_grad_(False)
    twins.train(steps=1)
    assert (len(first.calls), len(root.calls)) == (4, 2)


@on_ranks(2)
def test_a_custom_all_reduce_needs_replicas_and_gets_a_custom_allocators_memory(rank, world):
    with pytest.raises(ValueError, match="requires a replication mesh"):
        Twins(Stack, rank, world).shard("").model.set_custom_all_reduce(AllReduce())
    twins = CloseTwins(Stack, rank, world).shard("", mesh=mesh_of(replicas=2, shards=1))
    twins.model.set_custom_reduce_scatter(source := ReduceScatter())
    twins.model.set_custom_all_reduce(reduce := AllReduce())
    twins.train(steps=1)
    assert reduce.storage == source._buffers[-1].untyped_storage().data_ptr()
