"""However a weight is written, and whenever, the next forward and the state dict have the value."""

import copy

import pytest
import torch
from oracle import Descent, score
from scripts import Assembly, from_each_rank, pattern, scripted, whole
from torch import nn
from torch.distributed.tensor import DTensor
from toys import Stack, mlp


def local(p):
    return p.to_local() if isinstance(p, DTensor) else p


def assign(p, values):
    p.data = values


# Each takes a matrix, under no_grad.
WRITES = {
    "mul_": lambda p: p.mul_(0.5),
    "data.copy_": lambda p: p.data.copy_(p.data / 2),
    "copy_ of a plain tensor": lambda p: p.copy_(pattern(*p.shape)),
    "a broadcast operand": lambda p: p.detach().add_(pattern(p.shape[1])),
    "data =": lambda p: assign(p, p.data / 2),
    "data = a plain tensor": lambda p: assign(p, pattern(*p.shape)),
    "out=": lambda p: torch.mul(p, 0.5, out=p),
    "foreach": lambda p: torch._foreach_mul_([p], 0.5),
    "rows": lambda p: p.__setitem__(slice(1, 4), 0),
    "the last row's view": lambda p: p[-1].fill_(0.25),
    "data's rows": lambda p: p.data.__setitem__(slice(2, None), p.data[:2].mean(0)),
    "a column": lambda p: p.data[:, 5].zero_(),
    "flattened": lambda p: p.view(-1)[3:30].neg_(),
    "transposed": lambda p: p.T[2:7].mul_(2),
    "a mask of itself": lambda p: p.__setitem__(p.abs() < 0.2, 0),
    "a plain mask": lambda p: p.masked_fill_(pattern(*p.shape) > 0, 0),
    "index_fill_": lambda p: p.index_fill_(0, torch.tensor([0, 4]), 1),
    "the diagonal": lambda p: p.fill_diagonal_(1),
    "tril_": lambda p: p.tril_(),
    "constant_": lambda p: nn.init.constant_(p, 0.25),
    "eye_": nn.init.eye_,
    "the local tensor": lambda p: local(p).mul_(0.5),
    "the local tensor's data": lambda p: local(p.data).data.mul_(0.5),
}
MOMENTS = {
    "at once": lambda job, model: None,
    "after an evaluation": lambda job, model: job.evaluate(model),
    "after a forward that has no backward": lambda job, model: job.loss(model),
    "after a backward": lambda job, model: job.backward(job.loss(model)),
    "after unshard": lambda job, model: job.only_sharded(model, "unshard"),
}


def see_state(job, model):
    for name, value in model.state_dict().items():
        job.see(value, f"the state's {name}")


@scripted(write=WRITES, moment=MOMENTS)
def test_a_write_reaches_the_next_forward_and_the_state(job, write, moment):
    model = job.stack()
    moment(job, model)
    with torch.no_grad():
        for p in model.head.weight, dict(model.named_parameters())["second.0.weight"]:
            write(p)
    job.backward(job.loss(model))
    see_state(job, model)


@scripted(write=WRITES)
def test_a_forward_may_write_to_a_unit_that_may_be_on_its_way(job, write):
    def forward(m, x):
        h = m.first(x)
        from_each_rank(None)  # the gather has time to read the old values
        with torch.no_grad():
            write(m.second[0].weight)
        return m.second(h)

    model = job.shard(Assembly(forward, first=mlp(), second=mlp()), *Stack.UNITS)
    for _ in range(2):  # the first pass shows what to prefetch
        job.evaluate(model)
        job.train(model, steps=1)


# Plain autograd sees only the first of these.
COPIES = {
    "copy_": torch.no_grad()(lambda p, values: p.copy_(values)),
    "data.copy_": lambda p, values: p.data.copy_(values),
    "data =": assign,
    "the local tensor": torch.no_grad()(lambda p, values: local(p).data.copy_(local(values))),
}


def with_other_weights(job, model, put):
    trained = [p.detach().clone() for p in model.parameters()]
    for p, values in zip(model.parameters(), trained, strict=True):
        put(p, values / 2)
    with torch.no_grad():
        output = model(job.batch())
    for p, values in zip(model.parameters(), trained, strict=True):
        put(p, values)
    return output


@scripted(put=COPIES)
def test_other_weights_may_be_swapped_in_and_out_before_a_forward(job, put):
    job.train(job.stack(), lambda m: score(with_other_weights(job, m, put) - m(job.batch())))


@scripted(put={name: put for name, put in COPIES.items() if name != "copy_"})
def test_other_weights_may_be_swapped_in_and_out_before_a_backward(job, put):
    job.train(job.stack(), lambda m: score(m(job.batch()) - with_other_weights(job, m, put)))


@scripted(put=COPIES)
def test_a_sharded_average_follows_the_model(job, put):
    model = job.stack()
    average = job.shard(Stack().requires_grad_(False), *Stack.UNITS)
    for _ in range(2):
        job.train(model, steps=1)
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            put(slow, (3 * slow.data + fast.data) / 4)
        job.evaluate(average)
    see_state(job, average)


@scripted(mixed=False)
def test_an_adapter_may_be_merged_for_an_evaluation_and_taken_out_again(job):
    def forward(m, x):
        return m.base(x) if m.is_merged else m.base(x) + m.up(m.down(x))

    base, down, up = (nn.Linear(*size, bias=False) for size in [(8, 5), (8, 3), (3, 5)])
    model = Assembly(forward, base=base.requires_grad_(False), down=down, up=up)
    job.shard(model, "up", "")
    for sign in 1, -1, 1, -1:
        model.base.weight.data += sign * (model.up.weight @ model.down.weight).detach()
        model.is_merged = sign > 0
        job.evaluate(model) if model.is_merged else job.train(model, steps=1)


@scripted(
    mixed=False,
    change={
        "a step": lambda model: torch.optim.SGD(model.parameters(), 0.5).step(),
        "a write to a block": torch.no_grad()(lambda model: model.second[2].weight.mul_(2)),
        "a write to the root": torch.no_grad()(lambda model: model.head.weight.mul_(2)),
        "loading": lambda model: model.load_state_dict(Stack().state_dict()),
    },
)
def test_a_backward_is_refused_if_the_weights_that_it_needs_have_changed(job, change):
    model = job.stack()
    first, second = job.loss(model), job.loss(model)
    job.backward(first)
    change(model)
    with pytest.raises(RuntimeError, match="modified"):
        second.backward()
    model.zero_grad()
    job.train(model, steps=1)


@scripted(
    prepare={
        "sharding": lambda model: None,
        "assigning shards": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
        "assigning wholes": lambda m: m.load_state_dict(Stack().state_dict(), assign=True),
        "a cast": lambda model: model.double().float(),
        "data =": lambda model: assign(model.head.weight, pattern(5, 8)),
    }
)
def test_a_state_dict_that_is_kept_follows_training(job, prepare):
    model = job.stack()
    prepare(model)
    state = model.state_dict()
    job.backward(job.loss(model))
    job.step(Descent(model.parameters()))
    for name, value in state.items():
        job.see(value, f"the kept {name}")


def on_meta(job, build):
    with torch.device("meta"):
        model = build()
    return job.shard(model, "").to_empty(device=torch.get_default_device())


@scripted(
    mixed=False,
    initialise={
        "reset_parameters": lambda m: m.reset_parameters(),
        "normal_": lambda m: m.weight.data.normal_(std=0.1),
        "trunc_normal_": lambda m: nn.init.trunc_normal_(m.weight, std=0.1),
        "xavier_uniform_": lambda m: nn.init.xavier_uniform_(m.weight),
        "orthogonal_": lambda m: nn.init.orthogonal_(m.weight),
        "randn_like": lambda m: m.weight.data.copy_(torch.randn_like(m.weight)),
        "half by half": lambda m: [half.uniform_(-1, 1) for half in m.weight.data.chunk(2)],
    },
    seed={"one seed": lambda rank: 1, "a seed for each rank": lambda rank: rank},
)
def test_random_rows_are_independent_under_any_seeding(job, initialise, seed):
    model = on_meta(job, lambda: nn.Linear(32, 47, bias=False))
    torch.manual_seed(seed(job.rank))
    initialise(model)
    initialise(plain := nn.Linear(32, 47, bias=False))
    weight = whole(model.weight).detach()
    assert weight.unique().numel() > 0.99 * weight.numel()
    assert 0.9 < weight.std() / plain.weight.std() < 1.1


@scripted(padding={"first": 0, "in the middle": 6, "last": 10})
def test_resetting_an_embedding_zeroes_its_padding_row_alone(job, padding):
    model = on_meta(job, lambda: nn.Embedding(11, 8, padding_idx=padding))
    torch.manual_seed(job.rank)
    model.reset_parameters()
    job.see(model(torch.arange(11)).any(1).tolist())
