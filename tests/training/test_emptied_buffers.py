"""Buffers through `to_empty`: values are kept, and reading one that nobody set raises."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracle import Twins, assert_same, batch, batch_loss
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard as fsdp2
from torch.distributed.tensor import DTensor, Replicate

import fsdpc

UNSET = r"the buffer block\.scale of \w*Net has no values.*to_empty"


def values(dtype=torch.float32):
    return (torch.arange(8) % 3).to(dtype)


def multiply(block, x):
    return x * block.scale.to(x.dtype)


class Block(nn.Module):
    def __init__(self, use, dtype, persistent):
        super().__init__()
        self.use = use
        self.linear = nn.Linear(8, 8)
        self.register_buffer("scale", values(dtype), persistent=persistent)
        self.register_buffer("nothing", torch.empty(0), persistent=False)
        self.register_buffer("absent", None)

    def forward(self, x):
        return self.use(self, self.linear(x)) + self.nothing.sum()


class Net(nn.Module):
    def __init__(self, use=multiply, dtype=torch.float32, persistent=False):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.block = Block(use, dtype, persistent)

    def forward(self, x):
        return self.block(self.first(x))


def whole(model):
    model.to_empty(device=torch.get_default_device())


def twice(model):
    whole(model)
    whole(model)


def by_child(model):
    for child in model.children():
        whole(child)


def one_by_one(model):
    for module in model.modules():
        module.to_empty(device=torch.get_default_device(), recurse=False)


def from_a_plain_parent(model):
    whole(nn.Sequential(model))


def emptied(rank, world, *, units=("block", ""), empty=whole, prepare=None, **options):
    """Its parameters are loaded, and its buffers are not."""
    twins = Twins(lambda: Net(**options), rank, world)
    with torch.device("meta"):
        twins.model = Net(**options)
    if prepare:
        prepare(twins.model)
    empty(twins.shard(*units).model)
    twins.model.load_state_dict(dict(twins.oracle.model.named_parameters()), strict=False)
    return twins


LAYOUTS = [("block", ""), ("",), ("first", "block"), ("first", "block.linear")]
EMPTIERS = [whole, twice, by_child, one_by_one, from_a_plain_parent]


@on_ranks(2)
@pytest.mark.parametrize("empty", EMPTIERS)
def test_a_buffer_that_had_values_keeps_them(rank, world, empty):
    def prepare(model):
        model.block.scale = values()

    for units in LAYOUTS:
        emptied(rank, world, units=units, empty=empty, prepare=prepare).train(steps=1)


@on_ranks(2)
@pytest.mark.parametrize("empty", EMPTIERS)
def test_an_unset_buffer_is_refused_by_name_until_it_is_set(rank, world, empty):
    for units in LAYOUTS:
        twins = emptied(rank, world, units=units, empty=empty)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"the buffer (block\.)?scale of \w+ has no"):
                batch_loss(twins.model, rank, 0)
        twins.model.block.scale.copy_(values())
        twins.train(steps=1)
        assert type(twins.model.block.scale) is torch.Tensor


@on_ranks(2)
def test_a_block_that_was_emptied_before_its_root_was_sharded_is_checked(rank, world):
    class Outer(Net):
        def forward(self, x):
            return super().forward(x * self.block.scale)

    with torch.device("meta"):
        model = Outer(use=lambda block, x: x)
    for child in model.children():
        whole(fsdpc.fully_shard(child))
    with pytest.raises(RuntimeError, match=r"block\.scale of FSDPOuter"):
        fsdpc.fully_shard(model)(batch(rank, 0))


@on_ranks(2)
def test_every_dtype_is_told_apart_from_its_values(rank, world):
    floats = torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn
    for dtype in *floats, torch.int64, torch.int16, torch.uint8, torch.bool:
        with pytest.raises(RuntimeError, match=UNSET):
            batch_loss(emptied(rank, world, dtype=dtype).model, rank, 0)
        for value in 0, 1:
            twins = emptied(rank, world, dtype=dtype)
            for model in twins.model, *twins.oracle.replicas:
                model.block.scale.data.copy_(torch.full((8,), value))
            twins.train(steps=1)


def in_place(model, plain, folder):
    model.block.scale.copy_(values())


def by_assignment(model, plain, folder):
    model.block.scale = values()


def by_registering(model, plain, folder):
    model.block.register_buffer("scale", values())


def by_replacing_data(model, plain, folder):
    model.block.scale.data = values()


def through_data(model, plain, folder):
    model.block.scale.data.copy_(values())


def through_numpy(model, plain, folder):
    if not model.block.scale.is_cpu:
        pytest.skip("an array cannot share a card's memory")
    model.block.scale.numpy()[:] = values().numpy()


@torch.inference_mode()
def in_inference_mode(model, plain, folder):
    model.block.scale.copy_(values())


def by_loading(model, plain, folder):
    model.load_state_dict(plain.state_dict())


def by_assigning_state(model, plain, folder):
    model.load_state_dict({"block.scale": values()}, strict=False, assign=True)


def from_a_checkpoint(model, plain, folder):
    dcp.save(plain.state_dict(), checkpoint_id=folder)
    dcp.load(model.state_dict(), checkpoint_id=folder)


def from_rank_0(model, plain, folder):
    warnings.filterwarnings("ignore", "`_get_pg_default_device`|Multiple backends")  # torch's own
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if dist.get_rank() else plain.state_dict(), options=options)


def by_a_collective(model, plain, folder):
    if dist.get_rank() == 0:
        model.block.scale.copy_(values())
    dist.broadcast(model.block.scale, 0)


def by_a_pre_hook(model, plain, folder):
    model.block.register_forward_pre_hook(lambda block, _: in_place(model, plain, folder))


@on_ranks(2)
@pytest.mark.parametrize("late", [False, True], ids=["at-once", "after-a-refusal"])
def test_a_buffer_counts_as_set_however_it_was_set(rank, world, late, tmp_path):
    for fill in [
        *(in_place, by_assignment, by_registering, by_replacing_data, through_data),
        *(in_inference_mode, by_loading, by_assigning_state, from_a_checkpoint, from_rank_0),
        *(by_a_collective, by_a_pre_hook, through_numpy),
    ]:
        twins = emptied(rank, world, persistent=True)
        if late:
            with pytest.raises(RuntimeError, match=UNSET):
                batch_loss(twins.model, rank, 0)
        fill(twins.model, twins.oracle.model, tmp_path)
        twins.train(steps=2)
        assert type(twins.model.block.scale) is torch.Tensor, fill


def filling(write):
    def use(block, x):
        write(block)
        return multiply(block, x)

    return use


USES = {
    "never": lambda block, x: x,
    "described": lambda block, x: x.to(block.scale).type_as(block.scale) * len(block.scale),
    "as-a-template": lambda b, x: x + torch.ones_like(b.scale) + b.scale.new_ones(b.scale.shape),
    "copied-into": filling(lambda block: block.scale.copy_(values())),
    "through-data": filling(lambda block: block.scale.data.copy_(values())),
    "by-index": filling(lambda block: block.scale.__setitem__(torch.arange(8), values())),
    "in-halves": filling(lambda block: [half.fill_(2) for half in block.scale.chunk(2)]),
    "as-an-output": filling(lambda block: torch.add(values(), 1, out=block.scale)),
    "initialised": filling(lambda block: nn.init.ones_(block.scale)),
    "assigned": filling(lambda block: setattr(block, "scale", values().to(block.scale.device))),
    "cast-first": filling(lambda b: setattr(b, "scale", b.scale.to(torch.float64).fill_(2))),
    "in-part": lambda block, x: x * block.scale[:1].fill_(3) * block.scale[0],
}


@on_ranks(2)
@pytest.mark.parametrize("inference", [False, True], ids=["training", "inference"])
def test_a_forward_may_fill_an_unset_buffer_or_leave_it_unread(rank, world, inference):
    for use in USES.values():
        twins = emptied(rank, world, use=use)
        if not inference:
            twins.train(steps=2)
        with torch.inference_mode():
            assert_same(twins.model(batch(rank, 0)), twins.oracle.model(batch(rank, 0)))


READS = {
    "view": lambda block, x: x * block.scale[None, :].expand(4, 8),
    "data": lambda block, x: x * block.scale.data,
    "cast": lambda block, x: x * block.scale.double(),
    "item": lambda block, x: x * block.scale[0].item(),
    "list": lambda block, x: x * block.scale.tolist()[0],
    "copy": lambda block, x: x * block.scale.clone(),
    "array": lambda block, x: x * float(block.scale.cpu().numpy()[0]),
    "in-a-list": lambda block, x: x * torch.stack([block.scale])[0],
    "keyword": lambda block, x: torch.mul(x, other=block.scale),
    "update": lambda block, x: (block.scale.add_(1), x)[1],
    "norm": lambda block, x: nn.functional.batch_norm(x, block.scale, torch.ones(8)),
}


@on_ranks(2)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_read_of_an_unset_buffer_is_refused(rank, world, mode):
    for use in READS.values():
        model = emptied(rank, world, use=use).model
        with mode(), pytest.raises(RuntimeError, match=UNSET):
            model(batch(rank, 0))


@on_ranks(2)
def test_nor_may_a_loss_a_backward_or_an_export_read_an_unset_buffer(rank, world, tmp_path):
    model = emptied(rank, world, use=USES["never"], persistent=True).model
    with pytest.raises(ValueError, match=r"block\.scale has no values"):
        fsdpc.export(model, tmp_path)
    with pytest.raises(RuntimeError, match=UNSET):
        model(batch(rank, 0)) * model.block.scale
    (output := model(batch(rank, 0))).register_hook(lambda gradient: gradient * model.block.scale)
    with pytest.raises(RuntimeError, match=UNSET):
        output.sum().backward()


@on_ranks(2)
def test_a_buffer_that_is_first_read_later_is_refused_then_and_can_be_saved_before(rank, world):
    twins = emptied(
        rank, world, use=lambda b, x: x if b.training else multiply(b, x), persistent=True
    )
    twins.train(steps=2)
    torch.save(
        [twins.model.state_dict()["block.scale"], twins.model.block.scale], f := io.BytesIO()
    )
    assert [type(each) for each in torch.load(io.BytesIO(f.getvalue()))] == [torch.Tensor] * 2
    for model in copy.deepcopy(twins.model), twins.model, twins.model.double():
        with pytest.raises(RuntimeError, match=UNSET):
            model.eval()(batch(rank, 0, dtype=model.first.weight.dtype))


@on_ranks(2)
def test_casts_copies_and_other_kinds_of_forward_do_not_hide_an_unset_buffer(rank, world):
    def fresh():
        return emptied(rank, world).model

    x = batch(rank, 0)
    for model in fresh().bfloat16().half().float(), copy.deepcopy(fresh()):
        with pytest.raises(RuntimeError, match=UNSET):
            model(x)
    with fsdpc.gathered(model := fresh()):
        if rank == 0:
            with pytest.raises(RuntimeError, match=UNSET):
                model(x)
    (model := fresh()).scaled = lambda x: x * model.block.scale
    fsdpc.register_fsdp_forward_method(model, "scaled")
    with pytest.raises(RuntimeError, match=UNSET):
        model.scaled(x)


@on_ranks(2)
def test_a_buffer_that_is_a_dtensor_is_checked_too(rank, world):
    def prepare(model):
        local = model.block.scale
        model.block.scale = DTensor.from_local(local, mesh, [Replicate()], run_check=False)

    mesh = emptied(rank, world).model.first.weight.device_mesh
    model = emptied(
        rank, world, prepare=prepare, use=lambda b, x: x * (2 * b.scale).to_local()
    ).model
    with pytest.raises(RuntimeError, match=UNSET):
        model(batch(rank, 0))
    model.block.scale.to_local().zero_()
    assert_same(model(batch(rank, 0)), torch.zeros(4, 8))


@on_ranks(2)
def test_a_shared_buffer_may_be_set_through_one_module_or_through_each(rank, world):
    def prepare(model):
        model.register_buffer("same", model.block.scale, persistent=False)

    twins = emptied(rank, world, prepare=prepare, empty=one_by_one)
    twins.model.same.copy_(values())
    twins.train(steps=1)
    assert twins.model.same is twins.model.block.scale

    twins = emptied(rank, world, prepare=prepare)
    twins.model.block.scale.copy_(values())
    twins.model.same.zero_()
    twins.train(steps=1)


@on_ranks(2)
def test_a_norm_needs_its_statistics_but_not_its_count(rank, world):
    with torch.device("meta"):
        model = nn.Sequential(nn.BatchNorm1d(8))
    whole(fsdpc.fully_shard(model))
    nn.init.ones_(model[0].weight)
    nn.init.zeros_(model[0].bias)
    model[0].running_mean.zero_()
    with pytest.raises(RuntimeError, match=r"0\.running_var"):
        model(batch(rank, 0))
    model[0].running_var.fill_(1)
    plain = nn.BatchNorm1d(8)
    assert_same(model(batch(rank, 0)), plain(batch(rank, 0)))
    assert_same(model[0].running_var, plain.running_var)


@on_ranks(3)
def test_no_rank_waits_for_one_that_lacks_a_buffer(rank, world):
    model = emptied(rank, world).model
    if rank != 1:
        model.block.scale.copy_(values())
    with pytest.raises(RuntimeError, match=UNSET if rank == 1 else "rank 1"):
        batch_loss(model, rank, 0).backward()
    dist.barrier()


@on_ranks(2)
def test_nothing_is_left_on_a_model_whose_buffers_were_set(rank, world):
    def contents(model):
        return [(len(m._forward_pre_hooks), sorted(vars(m))) for m in model.modules()]

    twins, direct = emptied(rank, world), Twins(Net, rank, world).shard("block", "")
    twins.model.block.scale.copy_(values())
    twins.train(steps=1)
    direct.train(steps=1)
    assert contents(twins.model) == contents(direct.model)


@pytest.mark.backends("shm")
@on_ranks(2)
def test_other_models_are_emptied_as_torch_does_it(rank, world):
    emptied(rank, world)
    for shard in lambda model: model, fsdp2:
        with torch.device("meta"):
            model = shard(Net())
        hooks = len(model._forward_pre_hooks)
        whole(model)
        assert len(model._forward_pre_hooks) == hooks
        assert model(batch(rank, 0)).shape == (4, 8)


@pytest.mark.slow
@pytest.mark.backends("shm")
@on_ranks(2)
def test_compiled_blocks_stay_whole_and_are_checked(rank, world):
    warnings.simplefilter("ignore")  # the compiler's own
    twins = emptied(rank, world, units=("",))
    twins.model.block.scale.copy_(values())
    twins.model.block.compile(backend="eager", fullgraph=True)
    twins.train(steps=2)

    marked = emptied(rank, world, units=("",), use=lambda b, x: x.to(b.scale.device, b.scale.dtype))
    marked.model.block.compile(backend="eager", fullgraph=True)
    marked.train(steps=2)

    model = torch.compile(emptied(rank, world).model, backend="eager")
    with pytest.raises(RuntimeError, match=r"block\.scale of \w+ has no values"):
        model(batch(rank, 0))
