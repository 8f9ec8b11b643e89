"""A weight that is used outside its unit's forward is whole, and gets its averaged gradient."""

import torch
import torch.nn.functional as F
from oracle import score
from scripts import Assembly, pattern, scripted, whole
from torch import nn
from toys import Stack, mlp


class FusedProduct(torch.autograd.Function):
    """Like a library's fused loss, whose backward gives the weight's whole gradient."""

    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return h @ weight.to(h.dtype).T

    @staticmethod
    def backward(ctx, grad):
        h, weight = ctx.saved_tensors
        return grad @ weight.to(h.dtype), grad.T @ h


# Each gives logits, from hidden states and a weight of 5 rows.
PRODUCTS = {
    "linear": lambda h, w: F.linear(h, w.to(h.dtype)),
    "transposed": lambda h, w: h @ w.T.to(h.dtype),
    "einsum": lambda h, w: torch.einsum("bi,oi->bo", h, w.type_as(h)),
    "full_tensor": lambda h, w: F.linear(h, whole(w).to(h.dtype)),
    "in chunks": lambda h, w: torch.cat([h @ rows.to(h.dtype).t() for rows in w.split(2)], 1),
    "picked rows": lambda h, w: h @ w[torch.tensor([4, 0, 1, 3, 2])].to(h.dtype).T,
    "a custom function": FusedProduct.apply,
}
HEADS = {
    "in the root": ["body", ""],
    "a unit that is never called": ["body", "head", ""],
    "a unit with the norm": ["body", ["norm", "head"], ""],
}


def headless(forward=lambda m, x: m.norm(m.body(x))):
    return Assembly(forward, body=mlp(), norm=nn.LayerNorm(8), head=nn.Linear(8, 5, bias=False))


def train_and_validate(job, model, loss):
    for mode in torch.no_grad, torch.inference_mode:
        job.train(model, loss, steps=1)
        with mode():
            job.see(loss(model), "the validation loss")


@scripted(product=PRODUCTS, units=HEADS)
def test_a_loss_may_apply_the_head_after_forward(job, product, units):
    def loss(model):
        hidden = model(job.batch())
        return F.cross_entropy(product(hidden, model.head.weight).float(), job.tokens(5))

    train_and_validate(job, job.shard(headless(), *units), loss)


@scripted(product=PRODUCTS, units=HEADS)
def test_a_forward_may_apply_the_head_without_calling_it(job, product, units):
    model = headless(lambda m, x: product(m.norm(m.body(x)), m.head.weight))
    train_and_validate(job, job.shard(model, *units), job.loss)


@scripted(product=PRODUCTS)
def test_a_head_that_ran_on_one_token_may_be_applied_to_all_and_clipped(job, product):
    model = headless(lambda m, x: (h := m.body(x), m.head(h[:1])))
    job.shard(model, "body", "head", "")
    for _ in range(2):
        job.backward(score(product(model(job.batch())[0], model.head.weight)))
        job.see(nn.utils.get_total_norm([p.grad for p in model.head.parameters()]))
        nn.utils.clip_grad_value_(model.parameters(), 2**-6)
        job.step()


@scripted(units=HEADS)
def test_a_loss_may_apply_a_frozen_teachers_head(job, units):
    def logits(model, x):
        return F.linear(model(x), model.head.weight.to(job.dtype)).float()

    def loss(student):
        x = job.batch()
        return F.cross_entropy(logits(student, x), logits(teacher, x).softmax(1))

    teacher = job.shard(headless().requires_grad_(False), *units)
    job.train(job.shard(headless(), *units), loss)


@scripted(
    mixed=False,
    read={
        "a slice": lambda w, ids: w[3:7],
        "one row": lambda w, ids: w[-1],
        "a row of each rank's choice": lambda w, ids: w[int(ids[0])],
        "a slice of each rank's choice": lambda w, ids: w[: 1 + int(ids[0])].mean(0),
        "a tensor of indices": lambda w, ids: w[ids],
        "index_select": lambda w, ids: w.index_select(0, ids),
        "embedding": lambda w, ids: F.embedding(ids, w),
        "a mean": lambda w, ids: w.mean(0),
        "normalised": lambda w, ids: F.normalize(w, dim=0)[:4],
        "reshaped": lambda w, ids: w.reshape(-1)[5:37].view(4, 8),
        "joined to a plain tensor": lambda w, ids: torch.cat([pattern(1, 8), w])[:4],
        "detached": lambda w, ids: w.detach()[:4] * w[1],
    },
)
def test_a_parent_may_read_the_table_of_a_unit_below_it(job, read):
    def forward(m, x, ids):
        h = m.out(x + read(m.table.weight, ids))
        return h + m.table(ids) if m.calls else h

    model = Assembly(forward, table=nn.Embedding(11, 8), out=nn.Linear(8, 8))
    job.shard(model, "table", "")
    for model.calls in False, True:
        job.train(model, lambda m: score(m(job.batch(), job.tokens(11))), steps=1)


def orthogonality(weight):
    return (weight @ weight.T - torch.eye(len(weight))).square().mean()


PENALTIES = {
    "squares": lambda m: sum(p.square().sum() for p in m.parameters()),
    "norms": lambda m: sum(p.norm() for p in m.parameters()),
    "stacked": lambda m: torch.stack([p.abs().mean() for p in m.parameters()]).sum(),
    "one vector": lambda m: nn.utils.parameters_to_vector(m.parameters()).norm(),
    "the distance from plain tensors": lambda m: F.mse_loss(m.first[0].weight, pattern(11, 8)),
    "full_tensor": lambda m: orthogonality(whole(m.first[0].weight)),
    "full_tensor of a product": lambda m: whole(2 * m.second[2].weight).sin().sum(),
    "attributes": lambda m: orthogonality(m.first[0].weight) + orthogonality(m.head.weight),
    "two units' weights": lambda m: (m.head.weight @ m.second[2].weight).square().sum(),
}


def added_in_place(job, model, penalty):
    loss = job.loss(model)
    loss += penalty(model) / 8
    return loss


@scripted(
    mixed=False,
    penalty=PENALTIES,
    combine={
        "after forward": lambda job, m, penalty: job.loss(m) + penalty(m) / 8,
        "before forward": lambda job, m, penalty: penalty(m) / 8 + job.loss(m),
        "by each rank's own factor": lambda job, m, penalty: job.loss(m) * penalty(m) / 8,
        "in place": added_in_place,
        "alone": lambda job, m, penalty: penalty(m) / 8,
    },
)
def test_a_penalty_on_the_weights_counts_once(job, penalty, combine):
    job.train(job.stack(), lambda model: combine(job, model, penalty))


@scripted(
    mixed=False,
    statistic={
        "norm": lambda w: w.norm().item(),
        "sum": lambda w: w.sum().item(),
        "mean": lambda w: float(w.detach().mean()),
        "deviation": lambda w: w.data.std().item(),
        "largest": lambda w: w.abs().max().item(),
        "count": lambda w: (w > 0).sum().item(),
        "an element": lambda w: w[4, 7].item(),
        "a list": lambda w: w.tolist(),
        "an array": lambda w: w.detach().cpu().numpy().tolist(),
    },
)
def test_numbers_that_are_logged_of_a_weight_are_those_of_all_of_it(job, statistic):
    model = job.shard(Stack(), *Stack.UNITS)
    for _ in range(2):
        for weight in model.head.weight, model.first[0].weight:
            job.see(torch.tensor(statistic(weight)))
        job.loss(model)


NUMBERS = {
    "a norm": lambda w: w.grad.data.norm(2).item(),
    "a sum": lambda w: float(w.detach().sum()),
    "any": lambda w: bool((w.detach() == w.detach().max()).any()),
    "a clamped sum": lambda w: w.detach().abs().sum().clamp_(max=3.0).item(),
    "formatted": lambda w: float(f"{w.grad.norm():.9f}"),
}


@scripted(number=NUMBERS)
def test_a_number_that_is_read_from_a_shard_is_the_whole_weights(job, number):
    model = job.stack()
    job.backward(job.loss(model))
    job.see(torch.tensor(float(number(model.first[0].weight))))


OWN_FACTORS = {
    "a tensor": lambda w, x: x.mean() * w.square().sum(),
    "a number": lambda w, x: x.mean().item() * w.square().sum(),
    "a row": lambda w, x: w[int(x[0, :3].argmax())].square().sum(),
}


@scripted(mixed=False, penalty=OWN_FACTORS)
def test_a_penalty_may_depend_on_a_ranks_own_batch(job, penalty):
    model = job.stack()
    job.train(model, lambda m: job.loss(m) + penalty(m.first[0].weight, job.batch()))
