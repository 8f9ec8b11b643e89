"""No value depends on who calls fsdpc, and none of another model's depends on fsdpc."""

import copy
import functools

import torch
import torch.nn.functional as F
from meshes import mesh_of
from oracle import FP32_ROUNDING, assert_same, assert_shard_of, batch, batch_loss
from parts import nested
from ranks import on_ranks
from torch import nn
from torch.distributed import pipelining
from toys import Stack, mlp

import fsdpc


def through_frames(count, function, *args, **kwargs):
    if count == 0:
        return function(*args, **kwargs)
    return through_frames(count - 1, function, *args, **kwargs)


@on_ranks(2)
def test_wrappers_around_the_setters_do_not_change_a_split_backward(rank, world):
    mesh = mesh_of(pp=2, dp=1)
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Sequential(mlp(), mlp(), nn.Linear(8, 8)) for _ in range(4)))
    modules, stages = {i: copy.deepcopy(plain[i]) for i in range(rank, 4, 2)}, []
    for i, module in modules.items():
        for unit in module[0], module[1], module:
            fsdpc.fully_shard(unit, mesh=mesh["dp"])
        for name in filter(lambda name: name.startswith("set_"), vars(fsdpc.FSDPModule)):
            setattr(module, name, functools.partial(through_frames, i, getattr(module, name)))
        group = mesh.get_group("pp")
        stages.append(pipelining.PipelineStage(module, i, 4, torch.device("cpu"), group=group))
    schedule = pipelining.ScheduleInterleavedZeroBubble(stages, 4, loss_fn=F.mse_loss)
    for step in range(2):
        x, target = batch(0, step, (8, 8)), batch(1, step, (8, 8))
        schedule.step(target=target) if rank else schedule.step(x)
        F.mse_loss(plain(x), target).backward()
        for i, module in modules.items():
            for name, p in module.named_parameters():
                want = plain[i].get_parameter(name).grad
                assert_shard_of(p.grad, want, f"step {step}: {i}.{name}", FP32_ROUNDING)
            module.zero_grad()
        plain.zero_grad()


def plain_training():
    results = []
    for make in [
        functools.partial(torch.optim.SGD, momentum=0.5),
        functools.partial(torch.optim.Adam, foreach=True),
        functools.partial(torch.optim.AdamW, fused=True),
        functools.partial(torch.optim.AdamW, amsgrad=True),
    ]:
        torch.manual_seed(0)
        model, scaler = Stack(), torch.amp.GradScaler("cpu")
        optimizer = make(model.parameters(), lr=0.125)
        for index, kind in enumerate([2, "inf", 1]):
            scaler.scale(batch_loss(model, 0, index)).backward()
            scaler.unscale_(optimizer)
            results.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, kind))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        results.append(model.state_dict())
    return results


@on_ranks(1)
def test_a_plain_model_trains_to_the_same_bits_beside_a_sharded_one(rank, world):
    alone = plain_training()
    twins = nested(rank, world)
    twins.train(steps=1)
    twins.set_sync(False)
    twins.backward()
    batch_loss(twins.model, rank, 9)
    assert_same(plain_training(), alone)
    twins.set_sync(True)
    twins.train(steps=1)
