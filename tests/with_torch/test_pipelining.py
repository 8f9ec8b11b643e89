"""torch.distributed.pipelining, with each stage sharded over its own ranks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from features import FSDP2_FINALIZES_BY_HAND
from oracle import FP32_ROUNDING, Descent, assert_shard_of, batch
from ranks import on_ranks
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from toys import MIXED, Stack, mlp

import fsdpc

CPU = torch.device("cpu")
MICROBATCHES = 4
STAGES_PER_RANK = {
    "GPipe": 1,
    "1F1B": 1,
    "Interleaved1F1B": 2,
    "InterleavedZeroBubble": 2,  # splits backward into the inputs' part and the weights'
}


def stage_module():
    stage = Stack()
    stage.head = mlp()
    return stage


@on_ranks(4)
def test_a_pipeline_gives_the_plain_models_gradients(rank, world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    for name in STAGES_PER_RANK:
        for reshard in False, None:
            check_schedule(mesh, name, reshard)


@pytest.mark.slow
@pytest.mark.backends("c10d", "double-nccl")
@on_ranks(4)
def test_so_does_one_whose_collectives_overlap_compute(rank, world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    for name in STAGES_PER_RANK:
        for reshard in False, None:
            check_schedule(mesh, name, reshard)


@pytest.mark.skipif(not FSDP2_FINALIZES_BY_HAND, reason="this torch's schedules lack the options")
@pytest.mark.backends("shm", "c10d", "double-nccl")
@on_ranks(2)
def test_a_schedule_may_defer_its_wait_and_carry_gradients_to_its_next_call(rank, world):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))
    for name, under_one_root in [
        ("GPipe", False),
        ("Interleaved1F1B", False),
        ("Interleaved1F1B", True),
        ("InterleavedZeroBubble", False),
    ]:
        count = STAGES_PER_RANK[name]
        torch.manual_seed(0)
        plain = nn.Sequential(*(stage_module() for _ in range(count)))
        model, stages = copy.deepcopy(plain), []
        for i, module in enumerate(model):
            with fsdpc.patch_torch():
                for unit in map(module.get_submodule, Stack.UNITS):
                    torch.distributed.fsdp.fully_shard(unit, mesh=mesh["dp"])
            stages.append(
                pipelining.PipelineStage(module, i, count, CPU, group=mesh.get_group("pp"))
            )
        if under_one_root:
            fsdpc.fully_shard(model, mesh=mesh["dp"])
        schedule = getattr(pipelining, f"Schedule{name}")(
            stages if count > 1 else stages[0],
            2,
            loss_fn=lambda output, target: F.mse_loss(output, target, reduction="sum"),
            scale_grads=False,
            **({"defer_reduce_grad_wait": True} if count > 1 else {}),
        )
        shards = dict(model.named_parameters())
        for call, last in enumerate([True, False, False, True]):
            fsdpc.report(model, reset=True)
            schedule.step(batch(rank, call), target=batch(rank, 9), finalize_gradients=last)
            units = fsdpc.report(model).units[under_one_root:]
            for r in range(world):
                output = plain(batch(r, call))
                (F.mse_loss(output, batch(r, 9), reduction="sum") / world).backward()
            assert call == 0 or {unit.reductions for unit in units} == {int(last)}
            for key, p in plain.named_parameters() if last else ():
                assert_shard_of(shards[key].grad, p.grad, f"{name}: {key}", FP32_ROUNDING)
            for parameters in (shards.values(), plain.parameters()) if last else ():
                optimizer = Descent(parameters)
                optimizer.step()
                optimizer.zero_grad()


@on_ranks(1)
def test_each_stage_has_a_communication_context_of_its_own(rank, world):
    stages = [fsdpc.fully_shard(mlp()) for _ in range(2)]
    first, second = (stage._get_fsdp_state()._comm_ctx for stage in stages)
    assert first is not second


def check_schedule(mesh, name, reshard):
    position, replica = mesh.get_coordinate()
    torch.manual_seed(0)
    plain = nn.Sequential(*(stage_module() for _ in range(2 * STAGES_PER_RANK[name])))
    modules = {i: copy.deepcopy(plain[i]) for i in range(position, len(plain), 2)}
    reductions, stages = [], []
    for i, module in modules.items():
        for unit in Stack.UNITS:
            unit = module.get_submodule(unit)
            fsdpc.fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=reshard)
            unit.set_all_reduce_hook(lambda _: reductions.append(None))
        group = mesh.get_group("pp")
        stages.append(pipelining.PipelineStage(module, i, len(plain), CPU, group=group))
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=F.mse_loss
    )
    shards = {(i, key): p for i, m in modules.items() for key, p in m.named_parameters()}

    for step in range(3):
        data = [[batch(r, 2 * step + k, (8, 8)) for k in range(2)] for r in range(2)]
        inputs, target = data[replica]
        reductions.clear()
        if position == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=target)
        (sum(F.mse_loss(plain(x), y) for x, y in data) / 2).backward()
        for (i, key), p in shards.items():
            want = plain[i].get_parameter(key).grad
            assert_shard_of(p.grad, want, f"{name}, step {step}: {i}.{key}", FP32_ROUNDING)
        if step == 1:  # in the others, the schedule first tries a backward to learn the shapes
            assert len(reductions) == len(Stack.UNITS) * len(stages)
        for parameters in shards.values(), plain.parameters():
            optimizer = Descent(parameters)
            optimizer.step()
            optimizer.zero_grad()
        if step == 1 and position == 0:
            schedule.eval(inputs)
        elif step == 1:
            schedule.eval(target=target, losses=(losses := []))
            torch.testing.assert_close(
                torch.stack(losses).mean(), F.mse_loss(plain(inputs), target)
            )


@on_ranks(2)
def test_the_halves_of_a_split_backward_add_up_in_the_reduce_dtype(rank, world):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    stages = []
    for i in rank, rank + 2:
        module = nn.Sequential(nn.Linear(1, 1, bias=False))
        nn.init.ones_(module[0].weight)
        for unit in module[0], module:
            fsdpc.fully_shard(unit, mesh=mesh["dp"], mp_policy=MIXED)
        stages.append(pipelining.PipelineStage(module, i, 4, CPU, group=mesh.get_group("pp")))
    schedule = pipelining.ScheduleInterleavedZeroBubble(
        stages, MICROBATCHES, loss_fn=lambda output, _: output.sum(), scale_grads=False
    )
    inputs = torch.tensor([[512.0], [1.0], [512.0], [1.0]])  # bf16 rounds 513
    if rank == 0:
        schedule.step(inputs)
    else:
        schedule.step(target=inputs)
    for stage in stages:
        assert stage.submod[0].weight.grad.to_local().item() == inputs.sum().item()
