"""Meshes, collectives that keep count, and running one script on both fsdpc and FSDP2."""

import types
import warnings

import torch
import torch.distributed.fsdp
from oracle import FP32_ROUNDING, Descent, assert_same, batch, score
from torch.distributed.device_mesh import init_device_mesh

import fsdpc
from fsdpc._compat import groups


def mesh_of(**sizes):
    """For example `mesh_of(replicas=2, shards=2)`."""
    device = torch.get_default_device().type
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def one_backward(model, rank, index):
    loss = score(model(batch(rank, index)))
    loss.backward()
    return loss


def assert_same_shard(ours, theirs, what, tolerance=0.0):
    __tracebackhide__ = True
    if ours is None or theirs is None:
        assert ours is theirs, what
        return
    assert type(ours) is type(theirs), what
    assert (ours.shape, ours.placements) == (theirs.shape, theirs.placements), what
    assert ours.device_mesh == theirs.device_mesh, what
    assert_same(values_of(ours.to_local()), values_of(theirs.to_local()), what, tolerance)


def values_of(tensor):
    """A plain tensor as it is, or a list of those inside a subclass."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def assert_trains_like_fsdp2(build, rank, backward=one_backward, steps=2):
    """Train `build(library)` of both libraries, and compare all that a rank holds.

    `rank` chooses the batches. FSDP2's gradients are replaced by ours once they have been found
    close, so losses and parameters must agree bit for bit. Returns our model.
    """
    warnings.filterwarnings("ignore", module=r"torch\.")
    models = []
    for library in fsdpc, torch.distributed.fsdp:
        torch.manual_seed(0)
        models.append(build(library))
    assert isinstance(models[0], fsdpc.FSDPModule) and not isinstance(models[1], fsdpc.FSDPModule)
    ours, theirs = (dict(model.named_parameters()) for model in models)
    assert list(ours) == list(theirs)
    for step in range(steps):
        assert_same(*(backward(model, rank, step) for model in models), f"loss of step {step}")
        with torch.no_grad():
            for name, p in theirs.items():
                assert_same_shard(ours[name], p, name)
                assert_same_shard(ours[name].grad, p.grad, f"gradient of {name}", FP32_ROUNDING)
                if p.grad is not None:
                    p.grad.to_local().copy_(ours[name].grad.to_local())
        for parameters in ours, theirs:
            optimizer = Descent(parameters.values())
            optimizer.step()
            optimizer.zero_grad()
    return models[0]


class Collective:
    """Keeps its calls, and checks that they use the buffers that it has allocated."""

    def __init__(self, asynchronous=False):
        self.calls, self._buffers, self._asynchronous = [], [], asynchronous

    def allocate(self, size, *, dtype, device):
        self._buffers.append(torch.ones(size, dtype=dtype, device=device))
        return self._buffers[-1]

    def run(self, function, output_tensor, input_tensor, **options):
        own = {buffer.untyped_storage().data_ptr() for buffer in self._buffers}
        assert {t.untyped_storage().data_ptr() for t in (output_tensor, input_tensor)} <= own
        self.calls.append(types.SimpleNamespace(input=input_tensor.clone(), **options))
        return function(output_tensor, input_tensor, async_op=self._asynchronous, **options)


class AllGather(Collective):
    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        return self.run(groups.all_gather, output_tensor, input_tensor, group=group)


class ReduceScatter(Collective):
    def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
        return self.run(groups.reduce_scatter, output_tensor, input_tensor, group=group, op=op)
