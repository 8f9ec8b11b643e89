"""Parameters that say themselves what to gather, as quantised weights do."""

import copy
import functools
import importlib.util
import warnings

import pytest
import torch
from meshes import assert_trains_like_fsdp2, mesh_of
from oracle import BF16, FP16, FP32, CloseTwins, assert_same, batch, batch_loss, score
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from toys import Experts, Stack, mlp

import fsdpc
from fsdpc.experimental import AllGatherInput


class Wrapper(torch.Tensor):
    """Holds a plain tensor. Like torchao's weights, it gives plain results when it computes."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    KEEPS = "detach empty_like new_zeros slice view as_strided _to_copy split clone copy_"

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, *_):
        return cls(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        result = operator(*args, **kwargs)
        keeps = operator.overloadpacket.__name__ in cls.KEEPS.split()
        return tree_map_only(torch.Tensor, cls, result) if keeps else result


class Halved(Wrapper):
    """Travels as bf16, and is a plain tensor in the compute dtype afterwards."""

    def fsdp_pre_all_gather(self, mesh):
        assert mesh.ndim == 1
        return (self.inner.to(BF16),), "metadata"

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        assert metadata == "metadata"
        if out is None:
            whole = outputs[0].to(param_dtype, copy=True)
            return whole, (whole,)
        local = getattr(out, "_local_tensor", out).data
        local.copy_(outputs[0][: len(local)])
        return None


class Quantised(Wrapper):
    """Travels as padded int8 rows and a scale for each, and stays a subclass."""

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        assert isinstance(module, nn.Linear) and mp_policy.reduce_dtype is FP32
        assert outer_stride == (outer_size[1], 1)
        rows = self.inner.new_zeros(-(-outer_size[0] // mesh.size()), outer_size[1])
        rows[: len(self.inner)] = self.inner
        scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-3) / 127
        return ((rows / scales).round().to(torch.int8), scales), None

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        values = (outputs[0] * outputs[1]).to(param_dtype)
        if out is None:
            return Wrapper(values), (values,)
        out.inner.data.copy_(values[: len(out)])
        return None


class Aliased(Wrapper):
    """Its gathered form lies in the memory that the gather fills."""

    def fsdp_pre_all_gather(self, mesh):
        return (self.inner,), None

    def fsdp_post_all_gather(self, outputs, metadata, param_dtype, *, out=None):
        if out is None:
            return Wrapper(outputs[0]), outputs
        assert out.inner.data_ptr() == outputs[0].data_ptr()
        return None


def with_weights_of(kind, model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(kind(layer.weight.detach()), layer.weight.requires_grad)
    return model


def twins_with(kind, build, rank, world, *units, **options):
    twins = CloseTwins(build, rank, world)
    with_weights_of(kind, twins.model)
    twins.shard(*units, **options)
    for name, rule in twins.oracle.rules.items():
        if kind is Halved and name.endswith("weight"):
            rule.compute, rule.recast, rule.reduce = BF16, FP32, FP32
    return twins


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Halved, Aliased])
@on_ranks(1, 3)
def test_subclasses_and_plain_parameters_share_a_unit(rank, world, kind):
    for options in [
        {},
        {"reshard_after_forward": False},
        {"offload_policy": fsdpc.CPUOffloadPolicy(pin_memory=False)},
    ]:
        twins = twins_with(kind, Stack, rank, world, *Stack.UNITS, **options)
        twins.train(steps=2, microbatches=2)
        with torch.inference_mode():
            got = batch_loss(twins.model, rank, 0)
        assert_same(got, batch_loss(twins.oracle.replica(rank), rank, 0))
        twins.train(steps=1)
        assert type(twins.shards["head.weight"].to_local()) is kind


@pytest.mark.slow
@on_ranks(4)
def test_subclasses_go_with_replicas_neighbours_and_other_dimensions(rank, world):
    grid = torch.distributed.init_device_mesh(torch.get_default_device().type, (2, 2))
    for options in [
        {"mesh": grid},
        {"reshard_after_forward": 2},
        {"shard_placement_fn": lambda p: Shard(-1)},
    ]:
        twins = twins_with(Halved, lambda: mlp(hidden=12), rank, world, "0", "", **options)
        twins.train(steps=2)


@pytest.mark.slow
@on_ranks(2)
def test_frozen_unused_and_skipped_subclasses_get_no_gradient(rank, world):
    def build():
        model = Experts()
        model.experts[0].requires_grad_(False)
        return model

    twins = twins_with(Aliased, build, rank, world, "experts.0", "experts.3", "")
    twins.train(lambda model, r, i: score(model(batch(r, i), [0, 1] if r else [0])), steps=2)


@on_ranks(3)
def test_a_quantised_weight_with_several_parts_agrees_with_fsdp2(rank, world):
    def build(library):
        model = nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 6))
        policy = library.MixedPrecisionPolicy(BF16, FP32)
        library.fully_shard(with_weights_of(Quantised, model)[2], mp_policy=policy)
        return library.fully_shard(model, mp_policy=policy)

    assert_trains_like_fsdp2(build, rank)


@pytest.mark.slow
@on_ranks(4)
def test_a_subclass_inside_a_tensor_parallel_weight_agrees_with_fsdp2(rank, world):
    mesh = mesh_of(data=2, tensor=2)

    def build(library):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(mlp(hidden=12), mesh["tensor"], plan)
        for layer in model[::2]:
            layer.weight._local_tensor = Halved(layer.weight._local_tensor.detach())
        library.fully_shard(model[0], mesh=mesh["data"])
        return library.fully_shard(model, mesh=mesh["data"])

    assert_trains_like_fsdp2(build, rank // 2)


@pytest.mark.slow
@on_ranks(2)
def test_subclasses_survive_the_meta_device_and_a_deep_copy(rank, world):
    twins = CloseTwins(Stack, rank, world)
    with_weights_of(Aliased, twins.model.to("meta"))
    twins.shard(*Stack.UNITS).model.to_empty(device=torch.get_default_device())
    twins.model.load_state_dict(twins.oracle.model.state_dict())
    for _ in range(2):
        twins.shards = dict(twins.model.named_parameters())
        assert type(twins.shards["head.weight"].to_local()) is Aliased
        twins.train(steps=1)
        twins.model = copy.deepcopy(twins.model)


@on_ranks(2)
def test_the_two_methods_may_be_set_on_a_plain_shard_before_its_first_use(rank, world):
    twins = CloseTwins(Stack, rank, world).shard(*Stack.UNITS)
    local = twins.model.first[0].weight._local_tensor
    local.fsdp_pre_all_gather = lambda mesh: ((local.to(BF16),), "metadata")
    local.fsdp_post_all_gather = Halved.fsdp_post_all_gather.__get__(local)
    rule = twins.oracle.rules["first.0.weight"]
    rule.compute, rule.recast, rule.reduce = BF16, FP32, FP32
    twins.train(steps=2)


@on_ranks(2)
def test_a_subclass_may_get_the_two_methods_after_it_was_sharded(rank, world):
    twins = twins_with(Wrapper, Stack, rank, world, *Stack.UNITS)
    for name, shard in twins.shards.items():
        if name.endswith("weight"):
            local = shard._local_tensor
            local.fsdp_pre_all_gather = Aliased.fsdp_pre_all_gather.__get__(local)
            local.fsdp_post_all_gather = Aliased.fsdp_post_all_gather.__get__(local)
    twins.train(steps=2)


def subclass(before, after=lambda outputs: outputs[0], **methods):
    """`before` makes the contributions from a plain shard, and `after` the weight from them all."""

    def post(self, outputs, metadata, param_dtype, *, out=None):
        if out is None:
            whole = after(outputs).clone()
            return whole, (whole,)
        out.data.copy_(after(outputs)[tuple(map(slice, out.shape))])
        return None

    hooks = {"fsdp_pre_all_gather": lambda self, mesh: (before(self.inner), None)}
    return type("Custom", (Wrapper,), {**hooks, "fsdp_post_all_gather": post, **methods})


@on_ranks(1, 3)
def test_each_contribution_arrives_in_a_storage_of_its_own(rank, world):
    def after(outputs):
        assert [output.storage_offset() for output in outputs] == [0, 0]
        assert [o.untyped_storage().nbytes() for o in outputs] == [o.nbytes for o in outputs]
        return outputs[0] - outputs[1]

    kind = subclass(lambda shard: (2 * shard, shard), after)
    twins_with(kind, Stack, rank, world, *Stack.UNITS).train(steps=2)


@on_ranks(1, 2)
def test_an_all_gather_input_is_joined_on_the_dimension_that_it_names(rank, world):
    def before(shard):
        scale = torch.tensor(2.0**rank)
        return AllGatherInput((shard * scale).T, dim=-1), AllGatherInput(scale, dim=0)

    def after(outputs):
        columns, scales = outputs
        return (columns / scales.repeat_interleave(columns.shape[1] // world)).T.contiguous()

    twins_with(subclass(before, after), lambda: mlp(hidden=12), rank, world, "0", "").train(steps=2)


@on_ranks(3)
def test_a_subclass_may_be_sharded_unevenly_on_any_dimension(rank, world):
    columns = {"shard_placement_fn": lambda p: Shard(-1)}
    twins_with(subclass(lambda shard: [shard]), Stack, rank, world, "", **columns).train(steps=2)


@on_ranks(2)
@pytest.mark.parametrize("dim", [0, 1])
def test_later_contributions_may_be_the_bytes_of_the_first(rank, world, dim):
    calls = []

    def before(shard):
        calls.append(None)
        return [shard if len(calls) == 1 else shard.view(-1).view(torch.uint8)]

    options = {"reshard_after_forward": True, "shard_placement_fn": lambda p: Shard(dim)}
    layer = functools.partial(nn.Linear, 8, 6, bias=False)
    twins_with(subclass(before), layer, rank, world, "", **options).train(steps=2)
    assert len(calls) == 4


@on_ranks(2)
def test_later_contributions_may_be_shorter(rank, world):
    lengths = iter([4, 2, 1, 3])

    def before(shard):
        sent.append(next(lengths))
        return [shard, torch.full((sent[-1],), rank)]

    def after(outputs):
        assert len(outputs[1]) == 8
        assert outputs[1][: 2 * sent[-1]].tolist() == [0] * sent[-1] + [1] * sent[-1]
        return outputs[0]

    sent, layer = [], functools.partial(nn.Linear, 8, 6)
    kind = subclass(before, after)
    twins_with(kind, layer, rank, world, "", reshard_after_forward=True).train(steps=2)
    assert len(sent) == 4


@on_ranks(2)
@pytest.mark.parametrize(("releases", "keeps"), [(True, False), (False, False), (True, True)])
def test_a_subclass_says_whether_its_outputs_outlive_the_gather(rank, world, releases, keeps):
    outputs, sizes = [], []
    answer = {"fsdp_should_release_all_gather_outputs_after_post_all_gather": lambda _: releases}
    kind = subclass(lambda shard: [shard], lambda got: outputs.append(got[0]) or got[0], **answer)
    twins = twins_with(kind, lambda: nn.Linear(8, 6), rank, world, "", reshard_after_forward=True)
    twins.model.set_keep_unsharded_storage(keeps)

    def look(layer, *_):
        sizes.append(outputs[-1].untyped_storage().nbytes())
        weights.append(layer.weight)

    weights = []
    twins.model.register_forward_pre_hook(look)
    twins.train(steps=2)
    assert sizes == [0 if releases and not keeps else 4 * 8 * 6] * 2
    assert bool(weights[-1].untyped_storage().nbytes()) == keeps


@on_ranks(2)
def test_a_subclass_sees_its_own_policy_and_the_dtype_that_its_gradient_should_have(rank, world):
    seen = []

    class Asking(Aliased):
        def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
            seen.append(mp_policy.param_dtype)
            return (self.inner.to(mp_policy.param_dtype),), None

    policy = fsdpc.MixedPrecisionPolicy(FP16, param_dtype_override_fn=lambda _: BF16)
    model = fsdpc.fully_shard(with_weights_of(Asking, nn.Linear(4, 4)), mp_policy=policy)
    model.unshard()
    assert (seen, model.weight.dtype, model.weight.grad_dtype) == ([BF16], BF16, FP32)


@pytest.mark.slow
@on_ranks(2)
def test_a_subclass_that_only_labels_its_tensor_is_sharded_as_a_plain_one(rank, world):
    class Labelled(torch.Tensor):
        pass

    twins_with(Labelled, Stack, rank, world, *Stack.UNITS).train(steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_subclasses_go_with_activation_checkpointing(rank, world, reentrant):
    class Recomputed(Stack):
        def forward(self, x):
            return self.head(checkpoint(self.second, self.first(x), use_reentrant=reentrant))

    for kind in Halved, Aliased:
        twins_with(kind, Recomputed, rank, world, *Stack.UNITS).train(steps=2)


@on_ranks(2)
def test_a_subclass_that_breaks_the_protocol_is_named(rank, world):
    def weight_of(methods, base=Aliased, **options):
        model = with_weights_of(type("Odd", (base,), methods), nn.Linear(5, 4))
        fsdpc.fully_shard(model, **options)(torch.ones(5))

    with pytest.raises(NotImplementedError, match="weight is a Odd; a tensor subclass must define"):
        weight_of({}, Wrapper)
    with pytest.raises(ValueError, match="both"):
        weight_of({"fsdp_pre_all_gather": Aliased.fsdp_pre_all_gather}, Wrapper)
    with pytest.raises(TypeError, match=r"of weight must take \(mesh\)"):
        weight_of({"fsdp_pre_all_gather": lambda self: None})
    with pytest.raises(ValueError, match="wrap it in an AllGatherInput"):
        scalar = {"fsdp_pre_all_gather": lambda self, mesh: ((self.inner.sum(),), None)}
        weight_of(scalar, shard_placement_fn=lambda p: Shard(-1))
    with pytest.raises(ValueError, match="an AllGatherInput of weight has dim=2"):
        weight_of({"fsdp_pre_all_gather": lambda self, _: ([AllGatherInput(self.inner, dim=2)], 0)})
    with pytest.raises(TypeError, match="of weight must return a bool, not 1"):
        weight_of({"fsdp_should_release_all_gather_outputs_after_post_all_gather": lambda self: 1})
    with pytest.raises(ValueError, match=r"gave the shape \(1, 5\) for weight"):
        weight_of({"fsdp_post_all_gather": lambda self, outputs, *_: (outputs[0][:1], ())})


def with_torchao(kind, model):
    if kind == "float8":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        return convert_to_float8_training(model, config=config)
    if kind == "int8":
        from torchao.prototype.quantized_training import int8_mixed_precision_training
        from torchao.quantization import quantize_

        quantize_(model, int8_mixed_precision_training())
        return model

    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    for layer in model[::2]:
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 16, 4), requires_grad=False)
        layer.forward = lambda x, layer=layer: linear_nf4(x, layer.weight) + layer.bias
    return model


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")
@pytest.mark.parametrize("kind", ["float8", "int8", "nf4"])
@on_ranks(2)
def test_torchaos_weights_agree_with_fsdp2(rank, world, kind):
    def build(library):
        model = with_torchao(kind, mlp(32, 64, 32))
        policy = library.MixedPrecisionPolicy(BF16, FP32)
        library.fully_shard(model[2], mp_policy=policy)
        return library.fully_shard(model, mp_policy=policy)

    def backward(model, rank, step):
        loss = score(model(batch(rank, step, (32, 32))))
        loss.backward()
        return loss

    warnings.simplefilter("ignore")
    assert_trains_like_fsdp2(build, rank, backward, steps=3)
