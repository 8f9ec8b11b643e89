"""The methods of FSDPModule that steer overlap, and the functions beside them."""

import warnings

import pytest
import torch
import torch.distributed.fsdp
from meshes import AllGather, ReduceScatter, mesh_of
from oracle import BF16, CloseTwins, Descent, Twins, assert_same, batch, batch_loss, score, whole_of
from ranks import on_ranks
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.tensor import DTensor
from toys import MIXED, Experts, Stack, gathered_units, mlp

import fsdpc

BLOCKS = ("0", "1", "2", "3")


def chain():
    return nn.Sequential(*(mlp() for _ in BLOCKS))


def log_gathers(model):
    """A list of the blocks' gathers, as "g2", and forwards, as "f2"."""
    log = []

    class Logging(AllGather):
        def __call__(self, **arguments):
            log.append(self.name)
            return super().__call__(**arguments)

    for i, block in enumerate(model):
        block.set_custom_all_gather(gather := Logging())
        gather.name = f"g{i}"
        block[0].register_forward_hook(lambda *_, i=i: log.append(f"f{i}"))
        block[1].register_full_backward_hook(lambda *_, i=i: log.append(f"b{i}"))
    return log


@on_ranks(2)
def test_the_prefetch_setters_choose_which_gathers_start_early(rank, world):
    twins = Twins(chain, rank, world).shard(*BLOCKS, "")
    model, log = twins.model, log_gathers(twins.model)
    model[0].set_modules_to_forward_prefetch([model[1], model[2], model[2]])
    model[3].set_modules_to_backward_prefetch([model[2], model[1], model[0]])
    twins.train(steps=1)
    assert " ".join(log) == "g0 g1 g2 f0 f1 f2 g3 f3 g3 g2 g1 g0 b3 b2 b1 b0"

    log.clear()
    model[0].set_modules_to_forward_prefetch([])
    model[3].set_modules_to_backward_prefetch([])
    twins.train(steps=1)
    assert " ".join(log) == "g0 g1 f0 g2 f1 g3 f2 f3 g3 g2 b3 g1 b2 g0 b1 b0"


@pytest.mark.slow
@on_ranks(2)
def test_a_prefetch_of_any_unit_is_harmless(rank, world):
    """Also of one that does not run, has run, is running or belongs to another model."""
    units = ("experts.0", "experts.1", "experts.2", "")
    twins, other = (Twins(Experts, rank, world).shard(*units, mp_policy=MIXED) for _ in range(2))
    everything = [twins.model.get_submodule(unit) for unit in units]
    for module in everything:
        module.set_modules_to_forward_prefetch([*everything, other.model.experts[0]])
        module.set_modules_to_backward_prefetch([other.model, *everything])
    for _ in range(2):
        for each in twins, other:
            each.train(lambda model, r, i: score(model(batch(r, i), [0, 1, 0])), steps=1)
    assert not gathered_units(twins) and not gathered_units(other)


class Eager(Stack):
    """Gathers its second block while it runs the first."""

    def forward(self, x):
        handle = self.second.unshard(async_op=True) if hasattr(self.second, "unshard") else None
        x = self.first(x)
        if handle and len(x) > 1:
            handle.wait()
        return self.head(self.second(x))


@on_ranks(2)
def test_an_asynchronous_unshard_is_the_gather_of_the_next_forward(rank, world):
    twins = Twins(Eager, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    for counted in False, True:
        if counted:
            twins.model.second.set_custom_all_gather(gather := AllGather())
        for rows in 4, 1:
            handle = twins.model.unshard(async_op=True)
            assert isinstance(handle, torch.distributed.fsdp.UnshardHandle)
            twins.train(lambda model, r, i, n=rows: score(model(batch(r, i, (n, 8)))), steps=1)
            handle.wait()
            assert not gathered_units(twins)
    assert len(gather.calls) == 4


@pytest.mark.slow
@on_ranks(2)
def test_an_unshard_that_a_step_overtakes_is_not_used(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    twins.backward()
    handle = twins.model.first.unshard(async_op=True)
    twins.step()
    handle.wait()
    twins.train(steps=1)


@on_ranks(2)
def test_an_embedding_needs_no_gather_in_backward(rank, world):
    def loss(model, r, i):
        return score(model(batch(r, i).argmax(-1)))

    twins = Twins(lambda: nn.Sequential(nn.Embedding(9, 8), mlp()), rank, world)
    twins.shard("0", "1", "", mp_policy=MIXED).model[0].set_unshard_in_backward(False)
    twins.train(loss, steps=2, microbatches=2)
    twins.model[0].set_custom_all_gather(gather := AllGather())
    twins.train(loss, steps=2)
    assert len(gather.calls) == 2


@pytest.mark.slow
@on_ranks(2)
def test_more_reductions_may_be_open_at_once(rank, world):
    open_now, most = set(), []

    class Tracking(ReduceScatter):
        def __call__(self, **arguments):
            open_now.add(self)
            most[-1] = max(most[-1], len(open_now))
            return super().__call__(**arguments)

    twins = Twins(chain, rank, world).shard(*BLOCKS, "")
    for block in twins.model:
        block.set_custom_reduce_scatter(reduce := Tracking())
        block[0].weight.register_post_accumulate_grad_hook(lambda _, r=reduce: open_now.remove(r))
    for limit in 1, 3, 2:
        most.append(0)
        twins.model.set_reduce_scatter_max_input_buffers(limit)
        twins.train(steps=1)
    assert most == [1, 3, 2]


@pytest.mark.slow
@on_ranks(2)
def test_the_next_forward_waits_once_for_the_optimizers_event(rank, world):
    twins = Twins(chain, rank, world).shard(*BLOCKS, "")
    log = log_gathers(twins.model)

    class Event:
        def wait(self):
            log.append("wait")

    twins.model.set_post_optim_event(Event())
    twins.train(steps=2)
    assert log[0] == "wait" and log.count("wait") == 1


class Caller(nn.Module):
    """Tells the doubles where a forward ends. They see only calls of modules."""

    def forward(self, method, *args, **kwargs):
        return method(*args, **kwargs)


class Generator(Stack):
    def generate(self, x, *, rounds):
        """Uses the root's own parameters, and calls the root too."""
        for _ in range(rounds):
            x = self.first(x) + self(x) @ self.head.weight
        if rounds == 0:
            raise LookupError
        return x


@pytest.mark.parametrize("library", [fsdpc, torch.distributed.fsdp], ids=["ours", "torchs"])
@on_ranks(2)
def test_a_registered_method_is_a_forward(rank, world, library):
    def loss(model, r, i):
        x = batch(r, i)
        return score(Caller()(model.generate, x if model is twins.model else x.to(BF16), rounds=2))

    twins = Twins(Generator, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    for model in twins.model, twins.oracle.model:  # the second is plain, and stays as it is
        library.register_fsdp_forward_method(model, "generate")
    assert twins.model.generate.__doc__ == Generator.generate.__doc__
    twins.train(loss, steps=2)
    with torch.no_grad():
        assert_same(loss(twins.model, rank, 0), loss(twins.oracle.replica(rank), rank, 0))
    assert gathered_units(twins) == {""}
    with pytest.raises(LookupError):
        twins.model.generate(batch(rank, 0), rounds=0)
    twins.train(loss, steps=1)
    twins.train(steps=1)
    assert not gathered_units(twins)
    with pytest.raises(ValueError, match="method absent"):
        library.register_fsdp_forward_method(twins.model, "absent")


@pytest.mark.slow
@on_ranks(2)
def test_forward_itself_can_be_registered(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    fsdpc.register_fsdp_forward_method(twins.model, "forward")
    twins.train(lambda model, r, i: score(Caller()(model.forward, batch(r, i))), steps=1)
    twins.train(steps=1)


@pytest.mark.slow
@on_ranks(2)
def test_models_that_share_a_context_can_feed_each_other(rank, world):
    twins = Twins(lambda: nn.Sequential(chain(), chain()), rank, world)
    twins.shard("0.0", "0.2", "0", "1.1", "1")
    fsdpc.share_comm_ctx([])
    fsdpc.share_comm_ctx(list(twins.model))
    twins.train(steps=2)
    with pytest.raises(ValueError, match="not Sequential"):
        fsdpc.share_comm_ctx([twins.model])


@pytest.mark.slow
@pytest.mark.parametrize("offload", [fsdpc.OffloadPolicy(), fsdpc.CPUOffloadPolicy(False)], ids=str)
@on_ranks(4)
def test_hooks_on_shards_can_step_an_optimizer_during_backward(rank, world, offload):
    for mesh in mesh_of(shards=4), mesh_of(replicas=2, shards=2):
        hooked, twins = (
            CloseTwins(Stack, rank, world).shard(*Stack.UNITS, mesh=mesh, offload_policy=offload)
            for _ in range(2)
        )
        for p in hooked.shards.values():
            optimizer = Descent([p])
            p.register_post_accumulate_grad_hook(lambda _, o=optimizer: (o.step(), o.zero_grad()))
        for index in range(3):
            batch_loss(hooked.model, rank, index).backward()
            twins.train(steps=1)
        for name, p in hooked.shards.items():
            assert p.grad is None
            assert_same(p.to_local(), twins.shards[name].to_local(), name)


@pytest.mark.slow
@pytest.mark.parametrize("outside", [False, True])
@on_ranks(2)
def test_torchs_replicate_may_take_part_of_a_model(rank, world, outside):
    warnings.filterwarnings("ignore", module=r"torch\.")
    twins = CloseTwins(Stack, rank, world).shard("first")
    if outside:
        replicate(twins.model)
    else:
        replicate(twins.model.second)
        fsdpc.fully_shard(twins.model)
    twins.oracle.add_unit("", fsdpc.MixedPrecisionPolicy())
    batch_loss(twins.model, rank, 0).backward()
    twins.oracle.backward(batch_loss, 0)
    for name, p in twins.model.named_parameters():
        is_plain = name.startswith(("second", "head") if outside else "second")
        assert (type(p) is not DTensor) == is_plain
        got = p.grad if is_plain else whole_of(p.grad)
        assert_same(got, twins.oracle.model.get_parameter(name).grad, name)


@on_ranks(2)
def test_the_optimizers_event_may_be_whatever_the_devices_stream_records(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    for _ in range(2):
        twins.train(steps=1)
        stream = torch.get_device_module(torch.get_default_device()).current_stream()
        record = getattr(stream, "record_event", lambda: None)
        twins.model.set_post_optim_event(record())


@on_ranks(2)
def test_kept_storage_has_fixed_addresses_and_fresh_values(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS, mp_policy=MIXED)
    seen = {layer: [] for layer in (twins.model.first[0], twins.model.second[0], twins.model.head)}
    for layer, calls in seen.items():
        layer.register_forward_pre_hook(
            lambda layer, _, calls=calls: calls.append(
                (layer.weight.data_ptr(), layer.weight.untyped_storage())
            )
        )
    twins.train(steps=1)
    before = fsdpc.summary(twins.model).working_bytes

    def kept():
        return [calls[-1][1].nbytes() > 0 for calls in seen.values()]

    twins.model.set_keep_unsharded_storage(True, recurse=False)
    twins.train(steps=1)
    assert kept() == [False, False, True]
    twins.model.set_keep_unsharded_storage(True)
    twins.train(steps=3)
    assert kept() == [True] * 3 and gathered_units(twins) == set()
    assert [len({address for address, _ in calls[-3:]}) for calls in seen.values()] == [1] * 3
    assert fsdpc.summary(twins.model).working_bytes > before
    twins.model.set_keep_unsharded_storage(False)
    assert kept() == [False] * 3
    twins.train(steps=1)


@pytest.mark.backends("c10d", "double-nccl")
@on_ranks(2)
def test_in_the_current_stream_a_forward_prefetches_only_on_request(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    model, early = twins.model, []
    model.first[0].register_forward_pre_hook(
        lambda *_: early.append(model.second._fsdpc_unit.has_copy)
    )
    twins.train(steps=2)
    model.set_unshard_in_current_stream(True)
    twins.train(steps=1)
    model.first.set_modules_to_forward_prefetch([model.second])
    twins.train(steps=1)
    assert early[1:] == [True, False, True]


@on_ranks(2)
def test_the_copy_in_stream_is_that_of_the_forward_wherever_it_is_asked_for(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    streams = torch.get_device_module(torch.get_default_device())
    with pytest.raises(RuntimeError, match="first forward"):
        twins.model.get_all_gather_copy_in_stream()
    twins.train(steps=1)
    compute = streams.current_stream()
    with streams.stream(streams.Stream()):
        assert streams.current_stream() != compute
        assert twins.model.first.get_all_gather_copy_in_stream() == compute
