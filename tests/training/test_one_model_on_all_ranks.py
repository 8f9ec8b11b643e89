"""The ranks never drift into training different models."""

import contextlib
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from meshes import mesh_of
from oracle import Twins, assert_same, batch, batch_loss, score, whole_of
from ranks import on_ranks
from scripts import TOLERANCE, Assembly, from_each_rank, pattern, scripted, whole
from torch import nn
from torch.distributed.tensor import DTensor
from toys import Stack, mlp

import fsdpc


def add_adapter(job, model):
    model.first.append(nn.Linear(8, 8))


def replace_head(job, model):
    model.head = nn.Linear(8, 7)


def add_gain(job, model):
    model.second[0].gain = nn.Parameter(torch.tensor(0.75))
    model.second[0].register_forward_hook(lambda layer, _, y: y * layer.gain)


def add_replicated_shift(job, model):
    def shift(model, _, y):
        return y + (model.shift.to_local() if job.is_sharded else model.shift)

    values = pattern(5)
    if job.is_sharded:
        values = DTensor.from_local(values, mesh_of(ranks=job.world))
    model.shift = nn.Parameter(values)
    model.register_forward_hook(shift)


def add_what_one_rank_uses(job, model):
    model.extra = nn.Linear(5, 5)
    model.register_forward_hook(lambda m, _, y: y if job.rank else m.extra(y))


@scripted(
    mixed=False,
    add={
        f.__name__: f
        for f in [add_adapter, replace_head, add_gain, add_replicated_shift, add_what_one_rank_uses]
    },
    steps={"at once": 0, "after a step": 1},
)
def test_parameters_that_come_after_sharding_get_averaged_gradients(job, add, steps):
    model = job.stack()
    job.train(model, steps=steps)
    add(job, model)
    job.train(model, steps=1)
    for sync in False, True, True:
        job.set_sync(model, sync)
        job.backward(job.loss(model))
    job.step()


@scripted(
    mixed=False,
    units={"in the root": [""], "a unit": ["0", ""]},
    again={"left whole": [], "sharded again": ["0"]},
    unshards={"read by full_tensor": False, "read after unshard": True},
)
def test_an_embedding_may_be_replaced_by_a_longer_one(job, units, again, unshards):
    model = job.shard(nn.Sequential(nn.Embedding(7, 8), mlp()), *units)
    if unshards:
        job.only_sharded(model.get_submodule(units[0]), "unshard")
    rows = torch.cat([whole(model[0].weight).detach(), pattern(4, 8)])
    model[0] = nn.Embedding.from_pretrained(rows, freeze=False)
    job.train(job.shard(model, *again), lambda model: score(model(job.tokens(11))))


@on_ranks(2)
def test_a_late_parameter_that_differs_between_ranks_is_named(rank, world):
    model = Twins(Stack, rank, world).shard(*Stack.UNITS).model
    torch.manual_seed(rank)
    model.first.append(nn.Linear(8, 8))
    with pytest.raises(RuntimeError, match=r"first\.3\.weight was added after .* one seed"):
        batch_loss(model, rank, 0).backward()


def tempered():
    """The scalar is the first of its parameters."""
    return Assembly(lambda m, x: m.body(x) * m.gain, gain=nn.Parameter(torch.ones(())), body=mlp())


def fill_local_tensors(model):
    for p in model.parameters():
        p.detach().to_local().uniform_(-0.5, 0.5)


# Each runs with a seed for each rank. None stands for building the model so.
DRAWS = {
    "built apart": None,
    "local tensors": fill_local_tensors,
    "nn.init": lambda model: [nn.init.uniform_(p, -0.5, 0.5) for p in model.parameters()],
    "loaded": lambda model: model.load_state_dict(
        {key: torch.rand(value.shape) for key, value in model.state_dict().items()}
    ),
}


def drawn_apart(rank, draw, mesh):
    torch.manual_seed(rank)
    with contextlib.nullcontext() if draw is None else torch.device("meta"):
        model = tempered()
        model.gain.data.uniform_()
    for module in model.body, model:
        fsdpc.fully_shard(module, mesh=mesh)
    if draw is not None:
        draw(model.to_empty(device=torch.get_default_device()))
    return model


@on_ranks(4)
def test_replicas_and_scalars_that_were_drawn_apart_take_the_first_ranks_values(rank, world):
    for mesh in mesh_of(shards=4), mesh_of(replicas=2, shards=2):
        for how, draw in DRAWS.items():
            print(mesh, how)
            model, plain = drawn_apart(rank, draw, mesh), tempered()
            start = {name: p.detach().full_tensor() for name, p in model.named_parameters()}
            plain.load_state_dict(from_each_rank(start)[0])
            batch_loss(model, rank, 0).backward()
            (sum(batch_loss(plain, r, 0) for r in range(world)) / world).backward()
            for (name, p), want in zip(model.named_parameters(), plain.parameters(), strict=True):
                assert_same(whole_of(p), want.detach(), name)
                assert_same(whole_of(p.grad), want.grad, f"gradient of {name}", TOLERANCE)


@scripted(
    mixed=False,
    make={
        "SGD": lambda params: torch.optim.SGD(params, 0.25),
        "fused Adam": lambda params: torch.optim.Adam(params, eps=0.01, fused=True),
        "fsdpc's AdamW": lambda params: fsdpc.optim.AdamW(params, eps=0.01),
    },
    build={"a scalar first": tempered, "no scalar": mlp},
    row={"the first row": 0, "the last row": -1},
)
def test_an_overflow_in_one_ranks_rows_makes_every_rank_skip(job, make, build, row):
    def overflow(gradient):
        gradient = gradient.clone()
        gradient[row] = torch.inf
        return gradient

    model = job.shard(build(), "")
    optimizer = make(model.parameters())
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=256.0)
    for overflows in False, True, False:
        last = list(model.parameters())[-1]
        with last.register_hook(overflow if overflows else torch.clone):
            scaler.scale(job.loss(model)).backward()
        job.average()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        job.see(scaler.get_scale(), "the scale")
        job.see_parameters()


def as_the_first_rank_saved_it(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(from_each_rank(file.getvalue())[0]), weights_only=False)


@on_ranks(2)
def test_one_ranks_shards_are_refused_on_the_others(rank, world):
    twins = Twins(Stack, rank, world).shard(*Stack.UNITS)
    twins.backward()
    optimizer = torch.optim.SGD(twins.model.parameters(), 0.0, momentum=0.5)
    optimizer.step()
    for owner in twins.model, optimizer:
        state = as_the_first_rank_saved_it(owner.state_dict())
        refusal = pytest.raises(Exception, match=r"first\.0\.weight.* rank")
        with refusal if rank else contextlib.nullcontext():
            owner.load_state_dict(state)
    twins.check_parameters()
    twins.train(steps=1)


@pytest.mark.backends("shm")
@on_ranks(2)
def test_a_checkpoint_holds_one_ranks_scalars_and_statistics(rank, world, tmp_path):
    def build():
        model = tempered()
        model.shift = nn.Parameter(torch.zeros(()))
        model.body.extend(nn.BatchNorm1d(8) for _ in range(3))
        return fsdpc.fully_shard(model)

    model, resumed = build(), build()
    torch.manual_seed(rank)
    fill_local_tensors(model)
    model(batch(rank, 0) + rank)
    firsts = from_each_rank(dict(model.named_buffers()))[0]
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := resumed.state_dict(), checkpoint_id=tmp_path)
    resumed.load_state_dict(state)
    assert_same(dict(resumed.named_buffers()), firsts, "buffers")
    for (name, p), saved in zip(resumed.named_parameters(), model.parameters(), strict=True):
        assert_same(whole_of(p), whole_of(saved), name)


@scripted(mixed=False)
def test_a_probe_that_is_added_to_a_frozen_model_trains_alike_on_all_ranks(job):
    model = job.stack().requires_grad_(False)
    model.probe = nn.Linear(5, 2)
    job.train(model, lambda m: m.probe(m(job.batch())).square().mean())


@scripted(mixed=False)
def test_added_layers_go_with_shards_through_torchs_foreach_loops(job):
    model = job.stack()
    model.head = nn.Linear(8, 3)
    job.backward(job.loss(model))
    job.see(nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True))
    job.step(torch.optim.AdamW(model.parameters(), eps=1e-2, foreach=True))
