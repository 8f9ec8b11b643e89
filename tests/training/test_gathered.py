"""`fsdpc.gathered`: plain, whole parameters for a while."""

import copy
import io

import pytest
import torch
from oracle import BF16, FP32, Twins, assert_same, batch, batch_loss
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import fsdpc

POLICY = fsdpc.MixedPrecisionPolicy(BF16, FP32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 5), nn.Linear(5, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()))


def twins_of(rank, world):
    return Twins(Net, rank, world).shard("first", "second", "", mp_policy=POLICY)


def gathers(model):
    return sum(unit.gathers for unit in fsdpc.report(model).units)


@on_ranks(1, 3)
def test_inside_it_is_the_plain_model_and_ranks_may_differ(rank, world):
    twins = twins_of(rank, world)
    model, plain, x = twins.model, twins.oracle.model, batch(rank, 7)
    twins.train(steps=1)
    before = gathers(model)
    with fsdpc.gathered(model) as entered:
        assert entered is model
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        assert len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 6
        for _ in range(rank + 1):
            assert_same(model(x), plain(x))
            assert_same(model.head(x), plain.head(x))
            model.unshard()
            model.reshard()
        torch.save(model.state_dict(), file := io.BytesIO())
    assert gathers(model) == before
    assert_same(torch.load(io.BytesIO(file.getvalue())), plain.state_dict())
    twins.train(steps=1)


@on_ranks(2)
def test_with_mixed_precision_it_computes_as_training_does(rank, world):
    twins = twins_of(rank, world)
    with torch.inference_mode(), fsdpc.gathered(twins.model, mixed_precision=True):
        assert {p.dtype for p in twins.model.parameters()} == {BF16}
        got = twins.model(batch(rank, 0))
    assert_same(got, twins.oracle.replica(rank)(batch(rank, 0)).detach())
    twins.train(steps=1)


@on_ranks(1, 3)
def test_the_first_ranks_changes_are_written_back(rank, world):
    twins = twins_of(rank, world)
    other = Net().state_dict()
    twins.model.unshard()  # a copy that must not outlive the change
    with fsdpc.gathered(twins.model, write_back=True):
        if rank == 0:
            twins.model.load_state_dict(other, assign=world == 1)
    twins.oracle.model.load_state_dict(other)
    twins.check_parameters()
    twins.train(steps=1)


@on_ranks(2)
def test_changes_are_dropped_on_request_and_after_an_exception(rank, world):
    twins = twins_of(rank, world)
    with fsdpc.gathered(twins.model, write_back=False):
        nn.init.zeros_(twins.model.first.weight)
    with pytest.raises(KeyError), fsdpc.gathered(twins.model, write_back=True):
        nn.init.zeros_(twins.model.first.weight)
        raise KeyError
    twins.check_parameters()
    twins.train(steps=1)


@on_ranks(2)
def test_a_part_may_be_gathered_between_a_forward_and_its_backward(rank, world):
    twins = twins_of(rank, world)

    def loss(model, rank, index):
        value = batch_loss(model, rank, index)
        if model is twins.model:
            with fsdpc.gathered(model.head), fsdpc.gathered(model):
                assert_same(model.head.weight, twins.oracle.model.head.weight)
                assert_same(model.first.weight, twins.oracle.model.first.weight)
        return value

    twins.train(loss, steps=2)


@on_ranks(4)
def test_ties_scalars_replicas_and_later_dimensions(rank, world):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    plain[1].weight, plain.scale = plain[0].weight, nn.Parameter(torch.tensor(0.1))
    model = copy.deepcopy(plain)
    mesh = init_device_mesh(torch.get_default_device().type, (2, 2), mesh_dim_names=("a", "b"))
    for module in (*model, model):
        fsdpc.fully_shard(module, mesh=mesh, shard_placement_fn=lambda p: Shard(-1))
    with fsdpc.gathered(model, write_back=True), torch.no_grad():
        assert model[0].weight is model[1].weight
        assert_same(model.state_dict(), plain.state_dict())
        for p in model.parameters():
            p.mul_(2 + rank)
    with fsdpc.gathered(model):
        assert_same(model.state_dict(), {k: 2 * v for k, v in plain.state_dict().items()})


@on_ranks(2)
def test_misuse_is_named(rank, world):
    twins = twins_of(rank, world)
    model = twins.model

    def enter(*args, **kwargs):
        with fsdpc.gathered(*args, **kwargs):
            pass

    with pytest.raises(ValueError, match="nothing in Net is sharded"):
        enter(Net())
    with pytest.raises(TypeError, match=r"takes an nn\.Module, not list"):
        enter([model])
    with pytest.raises(ValueError, match="would round the shards"):
        enter(model, write_back=True, mixed_precision=True)
    outside = batch_loss(model, rank, 0)
    with fsdpc.gathered(model):
        with pytest.raises(ValueError, match="already gathered"):
            enter(model, mixed_precision=True)
        with pytest.raises(RuntimeError, match=r"gradient of head\.\w+ would be lost"):
            batch_loss(model, rank, 0).backward()
        with pytest.raises(RuntimeError, match="run its backward outside"):
            outside.backward()
        with pytest.raises(RuntimeError, match="copy the model's state_dict"):
            copy.deepcopy(model)
    with model.head.register_forward_pre_hook(lambda *_: enter(model)):  # noqa: SIM117
        with pytest.raises(RuntimeError, match="Net is in a forward"):
            model(batch(rank, 0))
    twins.train(steps=1)


@on_ranks(2)
def test_an_optimizer_that_would_not_train_is_refused(rank, world):
    twins = twins_of(rank, world)
    model = twins.model
    outside = torch.optim.SGD(model.parameters(), lr=1)
    batch_loss(model, rank, 0).backward()
    with fsdpc.gathered(model, write_back=True):
        inside = torch.optim.SGD(model.parameters(), lr=1)
        with pytest.raises(RuntimeError, match="would undo this optimizer step"):
            outside.step()
    with pytest.raises(RuntimeError, match=r"no longer the model's first\.weight"):
        inside.step()
    twins.check_parameters()
    outside.step()


@on_ranks(2)
def test_nothing_is_written_back_unless_all_of_it_fits(rank, world):
    twins = twins_of(rank, world)
    model = twins.model
    for bias, complaint in ((None, "be removed"), (nn.Parameter(torch.ones(9)), "change its")):
        with pytest.raises(ValueError, match=f"second.bias cannot {complaint}"):  # noqa: SIM117
            with fsdpc.gathered(model, write_back=True):
                nn.init.zeros_(model.first.weight)
                model.second.bias = bias
    with pytest.raises(ValueError, match=r"removed.*write_back=False"), fsdpc.gathered(model):
        nn.init.zeros_(model.first.weight)
        model.second.bias = None
    twins.check_parameters()
    twins.train(steps=1)


@on_ranks(2)
def test_tensor_parallel_parameters_keep_their_placements(rank, world):
    torch.manual_seed(0)
    model, other = nn.Linear(4, 6), nn.Linear(4, 6)
    mesh = init_device_mesh(torch.get_default_device().type, (1, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], ColwiseParallel())
    fsdpc.fully_shard(model, mesh=mesh["dp"])
    with fsdpc.gathered(model, write_back=True):
        model.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="weight must stay placed"):  # noqa: SIM117
        with fsdpc.gathered(model, write_back=True):
            model.weight = other.weight
    assert_same(model.weight.full_tensor(), other.weight)
