"""Judge recorded steps by a plain unsharded model, which replays every rank's batches.

Each step starts from the weights that the sharded model had, once those are found right. So
roundings do not build up, and the tolerances are those of a single step.
"""

import collections
import copy

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fsdpc._check.rank import Rank
from fsdpc._check.results import WrongValue
from fsdpc._check.training import DISTINCT_BATCHES, LEARNING_RATE, Model, Recipe, Step, batch

# Of a tensor's largest element. In fp32, one stray rounding to bf16 is 20 times too much. In bf16,
# cuBLAS may add in another order for a weight that lies elsewhere, which moves whole roundings:
# all of them together come to 2e-2.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 8e-2}
_UPDATE_TOLERANCE = 1e-5


def judge(rank: Rank, mesh: DeviceMesh, recipe: Recipe, steps: list[Step]) -> float:
    """Collective. Raises WrongValue, or returns the largest relative error of a gradient."""
    oracle = _Oracle(rank, mesh, recipe)
    # Every collective comes first, since a rank stops at its first wrong value.
    wholes = [oracle.assemble(step.before) for step in steps]
    oracle.check_start(steps[0])
    errors = [oracle.check_passes(i, step, wholes[i]) for i, step in enumerate(steps)]
    oracle.check_updates(steps)
    return max(errors)


class _Oracle:
    def __init__(self, rank: Rank, mesh: DeviceMesh, recipe: Recipe) -> None:
        self._rank, self._recipe = rank, recipe
        self._model = Model(rank.world).to(rank.device)
        self._index, self._shards = mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)
        self._group = mesh.get_group(1) if mesh.ndim > 1 else None

    def _own_rows(self, whole: Tensor) -> Tensor:
        rows = -(-len(whole) // self._shards)
        return whole[self._index * rows : (self._index + 1) * rows]

    def assemble(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """The whole weights, by torch's own all-reduce."""
        shapes = {name: param.shape for name, param in self._model.named_parameters()}
        sizes = [shape.numel() for shape in shapes.values()]
        flat = torch.zeros(sum(sizes), device=self._rank.device)
        parts = dict(zip(shapes, flat.split(sizes), strict=True))
        wholes = {name: part.view(shapes[name]) for name, part in parts.items()}
        for name, whole in wholes.items():
            self._own_rows(whole).copy_(shards[name])
        if self._shards > 1:
            dist.all_reduce(flat, group=self._group)
        return wholes

    def check_start(self, step: Step) -> None:
        for name, whole in self._model.state_dict().items():
            _compare(f"the first shard of {name}", step.before[name], self._own_rows(whole), 0)

    def check_passes(self, number: int, step: Step, weights: dict[str, Tensor]) -> float:
        rank, dtype, when = self._rank, self._recipe.dtype, f"in step {number + 1}"
        model = copy.deepcopy(self._model).to(dtype)
        model.load_state_dict(weights)
        params = dict(model.named_parameters())
        means = {name: torch.zeros_like(whole) for name, whole in weights.items()}
        users = collections.Counter(other % DISTINCT_BATCHES for other in range(rank.world))
        for other, count in users.items():
            for i, got in enumerate(step.losses):
                loss = model(batch(other, number, i).to(rank.device, dtype))
                gradients = torch.autograd.grad(loss, list(params.values()))
                for name, gradient in zip(params, gradients, strict=True):
                    means[name] += gradient.float() * (count / rank.world)
                if other == rank.rank % DISTINCT_BATCHES:
                    _compare(f"{when}, the loss", got, loss.detach(), TOLERANCE[dtype])
        return max(
            _compare(
                f"{when}, the gradient of {name}",
                step.gradients[name],
                self._own_rows(mean),
                TOLERANCE[dtype],
                whole=mean,
            )
            for name, mean in means.items()
        )

    def check_updates(self, steps: list[Step]) -> None:
        """Torch's AdamW gets the same gradients, on the CPU."""
        params = {name: shard.to("cpu", copy=True) for name, shard in steps[0].before.items()}
        optimizer = torch.optim.AdamW(params.values(), lr=LEARNING_RATE, foreach=False)
        for number, step in enumerate(steps, 1):
            for name, param in params.items():
                param.grad = step.gradients[name].cpu()
            optimizer.step()
            for name, param in params.items():
                _compare(f"after step {number}, {name}", step.after[name], param, _UPDATE_TOLERANCE)


def _compare(
    what: str, got: Tensor, want: Tensor, tolerance: float, whole: Tensor | None = None
) -> float:
    """The error, as a share of the largest element of `whole`, of which `want` is a part."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise WrongValue(f"{what} is {got.dtype} {[*got.shape]}, not {want.dtype} {[*want.shape]}")
    if not want.numel():
        return 0.0
    scale = (want if whole is None else whole).abs().max().item() or 1.0
    error = (got.to(want.device) - want).abs().max().item() / scale
    if not error <= tolerance:  # also for NaN
        raise WrongValue(f"{what} is off by {error:.2g} of its largest value (limit {tolerance:g})")
    return error
