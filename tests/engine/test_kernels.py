"""The choice among the variants of the kernels. test_conformance.py checks what they compute."""

import os

import backends
import pytest
import torch
from oracle import BF16, FP16, FP32
from ranks import on_ranks, run_ranks

import fsdpc
from fsdpc import _C
from fsdpc._comm.comm import comm_of


@pytest.mark.parametrize("variant", _C.cpu_variants())
def test_the_environment_forces_a_variant(variant, monkeypatch):
    def body(rank, world):
        model = fsdpc.fully_shard(torch.nn.Linear(2, 2))
        return comm_of(model.weight.device_mesh.get_group(), model.weight.device).kernels.name

    monkeypatch.setenv("FSDPC_CPU_KERNELS", variant)
    assert run_ranks(body, 1) == [variant]


def test_the_default_is_the_vector_variant_where_the_processor_has_it():
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert _C.Device(None).name == "avx2" or not has_avx2


def test_torchs_threads_do_the_work_and_change_no_bit():
    def body(rank, world, threads):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(4099, 1031), torch.nn.Embedding(3, 5))
        model.forward = lambda rows: model[0](rows).sum() * 0.1 + model[1].weight.sum()
        fsdpc.fully_shard(
            model, mp_policy=fsdpc.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        )
        optimizer = fsdpc.optim.AdamW(model.parameters())
        torch.set_num_threads(threads)
        before = len(os.listdir("/proc/self/task"))
        model.unshard()
        started = len(os.listdir("/proc/self/task")) - before
        for _ in range(2):
            model(torch.arange(rank, 4099, 1 + rank)).backward()
            optimizer.step()
        return started, [p.to_local().detach() for p in model.parameters()]

    alone, together = run_ranks(body, 2, 1), run_ranks(body, 2, 3)
    for (few, want), (many, got) in zip(alone, together, strict=True):
        assert many - few == 2
        assert all(map(torch.equal, got, want))


# ---- On a GPU


def variants_in_a_step(master, compute, reduce, unused=()):
    """The kernel of each launch in a unit's second step."""
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, False, dtype=master) for _ in range(4)))
    used = [layer for i, layer in enumerate(model) if i not in unused]
    model.forward = lambda: sum(layer.weight.sum() for layer in used)
    fsdpc.fully_shard(model, mp_policy=fsdpc.MixedPrecisionPolicy(compute, reduce))
    optimizer = fsdpc.optim.AdamW(model.parameters())
    for _ in range(2):
        with backends.gpu.journal() as journal:
            model().backward()
            optimizer.step()
    return [entry.what.removeprefix("fsdpc_") for entry in journal if entry.kind == "variant"]


@pytest.mark.backends("double-nccl")
@on_ranks(2)
def test_the_usual_policies_run_only_kernels_made_for_their_types(rank, world):
    for master, compute, reduce, expected in [
        (FP32, None, None, {"pack_BYTE_BYTE", "sum_F32_F32_F32", "adamw_F32_F32_F32"}),
        (FP32, BF16, FP32, {"pack_F32_BF16", "sum_BF16_F32_F32"}),
        (FP32, BF16, BF16, {"sum_BF16_BF16_BF16", "sum_BF16_BF16_F32"}),
        (FP32, None, BF16, {"sum_F32_BF16_BF16"}),
        (FP32, FP16, FP32, {"pack_F32_F16", "sum_F16_F32_F32"}),
        (FP32, FP16, FP16, {"sum_F16_F16_F16", "sum_F16_F16_F32"}),
        (BF16, None, FP32, {"sum_F32_F32_BF16", "adamw_BF16_BF16_BF16"}),
        (BF16, FP32, None, {"pack_BF16_F32"}),
        (FP16, None, FP32, {"sum_F32_F32_F16", "adamw_F16_F16_BF16"}),
    ]:
        variants = set(variants_in_a_step(master, compute, reduce))
        assert expected <= variants and not any("ANY" in name for name in variants)


@pytest.mark.backends("double-nccl")
@on_ranks(2)
def test_the_zeros_for_a_missing_gradient_take_no_launch_of_their_own(rank, world):
    usual = variants_in_a_step(FP32, BF16, FP32)
    assert variants_in_a_step(FP32, BF16, FP32, unused=[0, 2] if rank else []) == usual
