"""What a training loop does beside its steps: scaling an fp16 loss, evaluating, generating."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from language import LanguageModel, next_token_loss, tokens_of
from oracle import FP16, FP32, Descent, Twins, assert_same
from parts import lists_shards
from ranks import on_ranks
from toys import MIXED, gathered_units

import fsdpc


@on_ranks(3)
@pytest.mark.parametrize("reduce", [FP16, FP32], ids=["fp16", "fp32"])
def test_a_gradient_scaler_skips_the_same_steps_on_every_rank(rank, world, reduce):
    policy = fsdpc.MixedPrecisionPolicy(param_dtype=FP16, reduce_dtype=reduce)
    twins = Twins(LanguageModel, rank, world).shard(*LanguageModel.UNITS, mp_policy=policy)
    models = twins.model, twins.oracle.model
    scalers = [torch.amp.GradScaler("cpu", 2.0**17, growth_interval=2) for _ in models]
    optimizers = [Descent(model.parameters()) for model in models]
    scales = []
    for step in range(10):

        def loss(model, rank, index):
            if index == 7 and rank == 1:  # an overflow whose rows only rank 0 will hold
                hook = model.blocks[0].down.register_forward_hook(overflow_in_gate(model))
            value = next_token_loss(model, rank, index)
            if index == 7 and rank == 1:
                hook.remove()
            return scalers[model is not twins.model].scale(value)

        twins.backward(loss)
        for scaler, optimizer in zip(scalers, optimizers, strict=True):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        twins.check_parameters()
        scales.append(scalers[0].get_scale())
        assert scales[step] == scalers[1].get_scale()
    assert scales[0] < 2.0**17 and scales[7] < scales[6]
    assert all(p.isfinite().all() for p in twins.oracle.model.parameters())
    assert any(a <= b for a, b in itertools.pairwise(scales))


def overflow_in_gate(model):
    def hook(*_):
        def once(gradient):
            handle.remove()
            return gradient + torch.inf

        handle = model.blocks[0].gate.register_hook(once)

    return hook


def language_twins(rank, world, **options):
    return Twins(LanguageModel, rank, world).shard(*LanguageModel.UNITS, mp_policy=MIXED, **options)


def assert_generated(twins, tokens, length):
    prompt = tokens_of(twins.rank, 50)
    assert_same(tokens, twins.oracle.replica(twins.rank).generate(prompt, length), "tokens")


everywhere = pytest.mark.backends("shm", "c10d", "double-nccl")


@everywhere
@on_ranks(2)
def test_evaluation_between_steps_sees_the_latest_weights(rank, world):
    for mode in torch.inference_mode, torch.no_grad:
        for reshard in None, True, False:
            twins = language_twins(rank, world, reshard_after_forward=reshard)
            for index in range(3):
                with mode():
                    got = next_token_loss(twins.model, rank, index)
                assert_same(got, next_token_loss(twins.oracle.replica(rank), rank, index), "loss")
                kept = {None: {""}, True: set(), False: set(LanguageModel.UNITS)}[reshard]
                assert gathered_units(twins) == kept and lists_shards(twins.model)
                twins.train(next_token_loss, steps=1)


@everywhere
@on_ranks(3)
def test_ranks_generate_different_lengths_if_the_finished_keep_calling(rank, world):
    for library in None, fsdpc, torch.distributed.fsdp:
        twins = language_twins(rank, world)
        model = twins.model

        @torch.no_grad()
        def generate(tokens, length, model=model):
            while True:
                dist.all_reduce(unfinished := torch.tensor(length))
                if not unfinished:
                    return tokens
                longer = LanguageModel.generate(model, tokens, 1)
                if length:
                    tokens, length = longer, length - 1

        model.generate = generate
        if library is not None:
            library.register_fsdp_forward_method(model, "generate")
        for step in range(2):
            length = (rank + step) % world * 2
            assert_generated(twins, model.generate(tokens_of(rank, 50), length), length)
            twins.train(next_token_loss, steps=1)


@everywhere
@on_ranks(3)
def test_ranks_generate_on_their_own_while_the_model_is_kept_whole(rank, world):
    twins = language_twins(rank, world)
    model = twins.model
    units = [module for module in model.modules() if isinstance(module, fsdpc.FSDPModule)]
    for step in range(3):
        model.set_reshard_after_forward(False)
        for unit in units:
            unit.unshard()
        length = (rank + step) % world * 2
        assert_generated(twins, model.generate(tokens_of(rank, 50), length), length)
        model.set_reshard_after_forward(True)
        for unit in units:
            unit.reshard()
        twins.train(next_token_loss, steps=1)


@on_ranks(2, pg_timeout=20)
def test_a_rank_that_stops_early_and_trains_on_serves_the_others(rank, world):
    twins = language_twins(rank, world)
    assert_generated(twins, twins.model.generate(tokens_of(rank, 50), 2 * rank), 2 * rank)
    twins.train(next_token_loss, steps=1)
