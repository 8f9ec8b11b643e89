"""Bad arguments and tensors raise at the call, say why, and leave the model as it was."""

import pickle

import pytest
import torch
import torch.distributed.fsdp as torch_fsdp
from features import needs_mesh_per_parameter
from ranks import on_ranks
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_common as torchs
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fsdpc import DataParallelMeshDims, FSDPModule, MixedPrecisionPolicy, fully_shard


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def backward(model):
    model(torch.ones(2, 4)).sum().backward()


def assert_refused(model, error, message, **options):
    kind, params = type(model), list(model.parameters())
    with pytest.raises(error, match=message):
        fully_shard(model, **options)
    assert type(model) is kind and all(map(lambda a, b: a is b, model.parameters(), params))


@pytest.mark.parametrize("field", ["param_dtype", "reduce_dtype", "output_dtype"])
@pytest.mark.parametrize("dtype, error", [(torch.int8, ValueError), ("bf16", TypeError)])
def test_a_policy_takes_only_floating_dtypes(field, dtype, error):
    with pytest.raises(error, match=field):
        MixedPrecisionPolicy(**{field: dtype})
    torchs = torch_fsdp.MixedPrecisionPolicy(**{field: dtype})
    assert_refused(two_layers(), error, field, mp_policy=torchs)


@on_ranks(4)
def test_bad_options_are_refused(rank, world):
    model = two_layers()
    fp8 = torch_fsdp.MixedPrecisionPolicy(torch.float8_e4m3fn)
    for error, message, options in [
        (TypeError, "DeviceMesh", {"mesh": 4}),
        (TypeError, "MixedPrecisionPolicy", {"mp_policy": torch.bfloat16}),
        (TypeError, "ignored_params", {"ignored_params": {"0.weight"}}),
        (TypeError, "ignored_params", {"ignored_params": model[0].weight}),
        (ValueError, "must divide", {"reshard_after_forward": 3}),
        (ValueError, "must divide", {"reshard_after_forward": 0}),
        (ValueError, "bool", {"reshard_after_forward": "yes"}),
        (ValueError, "dimensions", {"mesh": init_device_mesh("cpu", (1, 2, 2))}),
        (NotImplementedError, "float8", {"mp_policy": fp8}),
        (TypeError, "shard_placement_fn", {"shard_placement_fn": 1}),
        (ValueError, "must return a Shard", {"shard_placement_fn": lambda p: Replicate()}),
        (TypeError, "OffloadPolicy", {"offload_policy": True}),
        (TypeError, "dp_mesh_dims", {"dp_mesh_dims": object()}),
    ]:
        assert_refused(model, error, message, **options)
    others = DeviceMesh("cpu", [1, 2])
    if rank == 0:
        assert_refused(model, ValueError, "rank 0 is not part", mesh=others)


def distributed(mesh, *placements):
    """A model whose last weight is a DTensor, so that a refusal comes after other parameters."""
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    for layer, where in zip(model, ([Replicate()] * mesh.ndim, placements), strict=True):
        layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, where))
    return model


@on_ranks(4)
def test_meshes_that_do_not_go_together_are_refused(rank, world):
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))
    line = init_device_mesh("cpu", (4,))
    for other in line, mesh["c"], mesh["a", "c"]:
        assert_refused(distributed(mesh["c"], Shard(0)), ValueError, "different, named", mesh=other)

    whole = distributed(mesh, Replicate(), Replicate(), Shard(0))
    for model, message, dims in [
        (whole, "names 'd', but", {"shard": "d"}),
        (whole, "'a' twice", {"shard": "a", "replicate": "a"}),
        (whole, "adjacent", {"shard": ("a", "c")}),
        (whole, r"1\.weight must be replicated on .* 'c'", {"shard": "c"}),
        (two_layers(), r"0\.weight is a plain tensor", {"shard": "a"}),
        (distributed(mesh["c"], Shard(0)), "must be on", {"shard": "a"}),
    ]:
        dims = DataParallelMeshDims(**dims)
        assert_refused(model, ValueError, message, mesh=mesh, dp_mesh_dims=dims)
    assert_refused(whole, ValueError, "dimensions are", mesh=line, dp_mesh_dims=dims)

    grid = {"mesh": mesh["a", "c"], "reshard_after_forward": 4}
    assert_refused(two_layers(), ValueError, "shard group, which is 2", **grid)

    model = two_layers()
    model[1].weight = model[0].weight
    fully_shard(model[0], mesh=mesh["a"])
    assert_refused(model[1], ValueError, "tied to .* another mesh", mesh=line)


@needs_mesh_per_parameter
@on_ranks(2)
def test_the_neighbours_must_divide_a_parameters_own_mesh(rank, world):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))
    own = torchs.ShardPlacementResult(None, torchs.FSDPMeshInfo(mesh["a"], 0))
    options = {"shard_placement_fn": lambda p: own, "reshard_after_forward": 2}
    assert_refused(two_layers(), ValueError, "shard group, which is 1", **options)


@on_ranks(2)
def test_a_bad_answer_about_a_parameter_names_it(rank, world):
    def override(dtype):
        return {"mp_policy": MixedPrecisionPolicy(param_dtype_override_fn=lambda p: dtype)}

    for error, message, options in [
        (ValueError, r"0\.bias, whose shape is \(4,\)", {"shard_placement_fn": lambda p: Shard(1)}),
        (ValueError, r"gave 0 for 0\.weight", {"shard_placement_fn": lambda p: 0}),
        (ZeroDivisionError, "zero", {"shard_placement_fn": lambda p: Shard(0 // (p.ndim - 1))}),
        (TypeError, r"override_fn\(0\.weight\) must be", override("bf16")),
        (ValueError, r"override_fn\(0\.weight\) must be", override(torch.int8)),
    ]:
        assert_refused(two_layers(), error, message, **options)
    with pytest.raises(TypeError, match="must be a function"):
        MixedPrecisionPolicy(param_dtype_override_fn=torch.float32)


@on_ranks(2)
def test_a_setter_that_refuses_its_argument_changes_nothing(rank, world):
    mesh = init_device_mesh("cpu", (2, 1))
    model = two_layers()
    for module in model[0], model:
        fully_shard(module, mesh=mesh)
    for error, message, call in [
        (ValueError, "not Linear", lambda: model.set_modules_to_forward_prefetch([model[1]])),
        (ValueError, "not str", lambda: model.set_modules_to_backward_prefetch(["0"])),
        (ValueError, "bool", lambda: model.set_reshard_after_forward(2)),
        (TypeError, "int", lambda: model.set_reduce_scatter_max_input_buffers(True)),
        (ValueError, "positive", lambda: model.set_reduce_scatter_max_input_buffers(0)),
        (TypeError, "Event", lambda: model.set_post_optim_event(1)),
        (TypeError, "allocate", lambda: model.set_custom_all_gather(print)),
        (TypeError, "allocate", lambda: model.set_custom_reduce_scatter(None)),
        (TypeError, "function", lambda: model.set_all_reduce_hook(1)),
        (ValueError, "stream", lambda: model.set_all_reduce_hook(torch.zero_, stream=object())),
    ]:
        with pytest.raises(error, match=message):
            call()
    backward(model)
    with pytest.raises(RuntimeError, match="root"):
        model[0].reset_iter_state()
    assert model[1].bias.grad.to_local().tolist() == [2.0] * 4


@on_ranks(1)
def test_bad_modules_are_refused(rank, world):
    with pytest.raises(TypeError, match=r"nn\.Module"):
        fully_shard("model")
    with pytest.raises(ValueError, match="at least one"):
        fully_shard([])
    assert_refused(nn.ModuleList(two_layers()), ValueError, "no forward")
    assert_refused(nn.LazyLinear(4), ValueError, "uninitialised")
    assert_refused(replicate(two_layers()), ValueError, "replicate")
    first = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="uninitialised"):
        fully_shard([first, nn.LazyLinear(4)])
    assert type(first) is nn.Linear and type(first.weight) is nn.Parameter
    model = fully_shard(two_layers())
    assert_refused(model, ValueError, "already sharded")
    assert_refused(model[0], ValueError, "children before their parents")


@on_ranks(2)
def test_parameters_without_plain_values_are_refused(rank, world):
    model = two_layers()
    model[1].weight = nn.Parameter(torch.ones(20)[4:].view(4, 4))
    model[1].weight.untyped_storage().resize_(0)
    assert_refused(model, ValueError, r"1\.weight has no values: its storage was freed")
    model[1].weight = nn.Parameter(torch.eye(4).to_sparse())
    assert_refused(model, RuntimeError, r"1\.weight is sparse")
    model[1].weight = nn.Parameter(torch.zeros(4, 4, dtype=torch.float8_e4m3fnuz))
    assert_refused(model, NotImplementedError, "float8_e4m3fnuz")


@pytest.mark.parametrize(
    "variable, value, error",
    [
        ("FSDPC_TRANSPORT", "pigeon", ValueError),
        ("FSDPC_TRANSPORT", "nccl", ValueError),
        ("FSDPC_CPU_KERNELS", "mmx", ValueError),
    ],
)
@on_ranks(1)
def test_a_bad_environment_variable_is_named(rank, world, variable, value, error, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert_refused(two_layers(), error, f"{variable}.*{value}")


@on_ranks(2)
def test_a_bad_divide_factor_leaves_the_old_one(rank, world):
    model = fully_shard(nn.Linear(4, 4))
    model.set_gradient_divide_factor(4)
    for factor in (0, -1.0, float("inf"), float("nan")):
        with pytest.raises(ValueError, match="positive and finite"):
            model.set_gradient_divide_factor(factor)
    with pytest.raises(TypeError, match="number"):
        model.set_gradient_divide_factor("2")
    backward(model)
    assert model.bias.grad.full_tensor().tolist() == [1.0] * 4


@on_ranks(1)
def test_every_method_of_torchs_class_is_ours(rank, world):
    model = fully_shard(two_layers())
    assert isinstance(model, torch_fsdp.FSDPModule) and type(model).__name__ == "FSDPSequential"
    assert type(model[:1]) is nn.Sequential
    for name, member in vars(torch_fsdp.FSDPModule).items():
        assert not callable(member) or name in vars(FSDPModule)
    with pytest.raises(NotImplementedError, match="state_dict"):
        pickle.dumps(model)


@on_ranks(2)
def test_a_shard_that_was_replaced_by_something_else_is_named(rank, world):
    model = fully_shard(two_layers())
    shard = model[1].weight
    replicated = distribute_tensor(torch.ones(4, 4), shard.device_mesh, [Replicate()])
    for wrong in (nn.Parameter(torch.ones(4, 4)), nn.Parameter(replicated), None):
        model[1].weight = wrong
        with pytest.raises(RuntimeError, match=r"1\.weight was replaced"):
            backward(model)
    model[1].weight = shard

    local = shard._local_tensor
    freed = torch.ones(9)[1:].view(2, 4)
    freed.untyped_storage().resize_(0)
    for wrong, message in [(torch.ones(3, 4), r"shape \(3, 4\)"), (freed, "freed")]:
        shard._local_tensor = wrong
        with pytest.raises(ValueError, match=rf"shard of 1\.weight .*{message}"):
            backward(model)
    shard._local_tensor = local
    backward(model)
    assert model[1].bias.grad.full_tensor().tolist() == [2.0] * 4


@on_ranks(2)
def test_a_model_on_the_meta_device_must_be_given_memory_first(rank, world):
    with torch.device("meta"):
        model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (world,)))
    with pytest.raises(RuntimeError, match=r"weight is on meta.*to_empty"):
        backward(model)
    model.to_empty(device="cpu")
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    assert model(torch.ones(4)).tolist() == [4.0] * 4


@on_ranks(2)
def test_bad_gradients_are_named(rank, world):
    model = fully_shard(nn.Embedding(4, 4, sparse=True))
    with pytest.raises(RuntimeError, match="gradient of weight is sparse"):
        model(torch.tensor([1])).sum().backward()

    model = fully_shard(nn.Linear(4, 4))
    with torch._C.DisableTorchFunctionSubclass():  # as a C++ extension may
        model.bias.grad = torch.zeros(4)
    with pytest.raises(ValueError, match=r"bias\.grad must be a DTensor"):
        backward(model)
    model.bias.grad = torch.zeros_like(model.bias)
    model.bias.grad.to_local().untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="gradient of bias has no values"):
        backward(model)
    model.zero_grad()
    backward(model)
    assert model.bias.grad.full_tensor().tolist() == [2.0] * 4
