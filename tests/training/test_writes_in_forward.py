"""What is written to a gathered parameter lasts: in forward, after `unshard` and in `gathered`."""

import contextlib

import torch
import torch.nn.functional as F
from oracle import score
from scripts import Assembly, from_each_rank, pattern, scripted
from torch import nn
from torch.nn.utils import parametrizations
from toys import Stack, mlp

import fsdpc


def assign(p, values):
    p.data = values


# Each takes a matrix, under no_grad. Where it changes a value, the result is exact in bf16.
EXACT_EDITS = {
    "data.clamp_": lambda p: p.data.clamp_(-0.125, 0.125),
    "clamp_": lambda p: p.clamp_(min=-0.125),
    "rows": lambda p: p.__setitem__(slice(1, 4), 0),
    "a column through detach": lambda p: p.detach()[:, 2].fill_(0.5),
    "a mask": lambda p: p.data.masked_fill_(pattern(*p.shape) > 0, 0),
    "data =": lambda p: assign(p, pattern(*p.shape).to(p.dtype)),
    "constant_": lambda p: nn.init.constant_(p, 0.125),
}
EDITS = EXACT_EDITS | {
    "data.mul_": lambda p: p.data.mul_(0.75),
    "normalised": lambda p: assign(p, F.normalize(p.data, dim=0)),
    "renorm_": lambda p: p.data.renorm_(2, 0, 0.25),
    "foreach": lambda p: torch._foreach_add_([p.data], 0.125),
    "out=": lambda p: torch.tanh(p, out=p),
}


class Constrained(nn.Linear):
    def __init__(self, edit, rows):
        super().__init__(8, rows)
        self.edit = edit

    def forward(self, x):
        with torch.no_grad():
            self.edit(self.weight)
        return super().forward(x)


@scripted(mixed=False, edit=EDITS)
def test_a_layer_may_constrain_its_own_weight(job, edit):
    model = nn.Sequential(mlp(), Constrained(edit, 8), nn.Tanh(), Constrained(edit, 5))
    job.shard(model, "0", "1", "")
    job.train(model, steps=1)
    job.evaluate(model)
    job.see_parameters()
    job.train(model, steps=1)


@scripted(name={name: name for name in ["rows", "a column through detach", "a mask"]})
def test_what_a_forward_leaves_alone_keeps_the_masters_precision(job, name):
    model = job.shard(nn.Sequential(Constrained(EDITS[name], 5)), "0", "")
    with torch.no_grad():
        model(job.batch())
        if not job.is_sharded:  # whose forward may have edited a cast
            EDITS[name](model[0].weight)
    job.see_parameters()


@scripted(
    mixed=False,
    table={
        "Embedding": lambda: nn.Embedding(11, 8, max_norm=1.5),
        "frozen": lambda: nn.Embedding(11, 8, max_norm=1.5).requires_grad_(False),
        "EmbeddingBag": lambda: nn.EmbeddingBag(11, 8, max_norm=1.5, norm_type=1),
    },
    units={"a unit": ["0", ""], "in the root": [""]},
)
def test_max_norm_shrinks_the_rows_that_any_rank_looks_up(job, table, units):
    def loss(model):
        ids = job.tokens(11).view(2, 2)
        if not job.is_sharded:
            model(torch.cat(from_each_rank(ids)).to(ids.device))
        return score(model(ids))

    job.train(job.shard(nn.Sequential(table(), nn.Linear(8, 5)), *units), loss, steps=3)


@scripted(
    mixed=False,
    follow={
        "data =": lambda slow, fast: assign(slow, (slow.data + fast.data) / 2),
        "in place": lambda slow, fast: slow.data.mul_(0.5).add_(fast.data, alpha=0.5),
        "lerp_": torch.no_grad()(lambda slow, fast: slow.lerp_(fast, 0.25)),
    },
    units={
        "one unit": [""],
        "the follower is a unit": ["slow", ""],
        "the leader is a unit": ["fast", ""],
        "both are": ["slow", "fast", ""],
    },
)
def test_a_forward_may_move_a_momentum_encoder(job, follow, units):
    def forward(m, x):
        for pair in zip(m.slow.parameters(), m.fast.parameters(), strict=True):
            follow(*pair)
        return m.fast(x) * m.slow(-x)

    model = Assembly(forward, fast=mlp(), slow=mlp().requires_grad_(False))
    job.train(job.shard(model, *units), steps=3)


@scripted(
    mixed=False,
    grow={
        "a new parameter": lambda m, values: setattr(m, "table", nn.Parameter(values, False)),
        "data =": lambda m, values: assign(m.table, values),
    },
    units={"a unit": ["0", ""], "in the root": [""]},
)
def test_a_forward_may_lengthen_a_frozen_table(job, grow, units):
    def forward(m, x):
        if len(m.table) < len(x):
            grow(m, pattern(len(x), 8))
        return m.mix(x * m.table[-len(x) :])

    layer = Assembly(forward, table=nn.Parameter(pattern(3, 8), False), mix=mlp())
    model = job.shard(nn.Sequential(layer, mlp()), *units)
    for rows in 2, 5, 4, 7, 3:
        job.backward(score(model(job.batch(rows))))
        job.step()


@scripted(mixed=False, units={"a unit": ["0", ""], "in the root": [""]})
def test_a_forward_may_take_a_bias_out_of_its_layer_for_a_while(job, units):
    def forward(m, x):
        bias = m.layer.bias
        m.layer.bias = None
        h = m.layer(x).sin()
        m.layer.bias = bias
        return h * bias

    job.train(job.shard(nn.Sequential(Assembly(forward, layer=nn.Linear(8, 8)), mlp()), *units))


@scripted(
    mixed=False,
    norm={
        "weight_norm": parametrizations.weight_norm,
        "spectral_norm": parametrizations.spectral_norm,
        "spectral_norm by a hook": nn.utils.spectral_norm,
    },
)
def test_normalised_weights_train_and_their_buffers_advance(job, norm):
    model = nn.Sequential(norm(nn.Linear(8, 11)), nn.Tanh(), norm(nn.Linear(11, 5)))
    job.train(job.shard(model, "0", ""), steps=3)
    for name, buffer in model.named_buffers():
        job.see(buffer, name)


@contextlib.contextmanager
def unsharded(model):
    model.unshard(), model.second.unshard()
    yield
    model.reshard(), model.second.reshard()


BLOCKS = {
    "unshard": unsharded,
    "gathered": fsdpc.gathered,
    "gathered with write_back": lambda model: fsdpc.gathered(model, write_back=True),
}


def inside(job, block, model):
    return block(model) if job.is_sharded else contextlib.nullcontext()


@scripted(mixed=False, edit=EDITS, block=BLOCKS)
def test_edits_of_whole_parameters_outlast_them(job, edit, block):
    model = job.stack()
    with inside(job, block, model), torch.no_grad():
        edit(model.head.weight)
        edit(next(model.second.parameters()))
    job.see_parameters()
    job.train(model, steps=1)


@scripted(
    change={
        "loading": lambda m: m.load_state_dict(Stack().state_dict()),
        "loading a part": lambda m: m.second.load_state_dict(mlp().state_dict()),
        "resetting": lambda m: m.head.reset_parameters(),
        "freezing": lambda m: m.second.requires_grad_(False),
        "freezing by attribute": lambda m: setattr(m.head.bias, "requires_grad", False),
    },
    block=BLOCKS,
)
def test_so_do_loading_resetting_and_freezing(job, change, block):
    model = job.stack()
    with inside(job, block, model):
        change(model)
    job.see_parameters()
    job.train(model, steps=1)


@scripted(edit=EXACT_EDITS)
def test_an_edit_that_one_rank_makes_inside_gathered_is_every_ranks(job, edit):
    model = job.stack()
    with inside(job, fsdpc.gathered, model), torch.no_grad():
        if job.rank == job.world - 1 or not job.is_sharded:
            edit(model.first[0].weight)
    job.train(model, steps=1)
