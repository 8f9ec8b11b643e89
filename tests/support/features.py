"""What the installed torch has, and marks for the tests that need it."""

import pytest
import torch
import torch.distributed.fsdp
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_common, _fsdp_state

FSDP2_FOLLOWS_GRAD_DTYPE = hasattr(torch.Tensor, "_has_grad_dtype_override")
FSDP2_FINALIZES_BY_HAND = hasattr(torch.distributed.fsdp.FSDPModule, "finalize_backward")


def needs(holder, name):
    return pytest.mark.skipif(
        not hasattr(holder, name), reason=f"torch {torch.__version__} has no {name}"
    )


needs_mesh_per_parameter = needs(_fsdp_common, "ShardPlacementResult")
needs_fsdp2_with_mesh_dims = needs(torch.distributed.fsdp, "DataParallelMeshDims")
needs_symmetric_memory = needs(_fsdp_collectives, "SymmMemAllGather")
needs_fsdp2_with_partial_lists = needs(_fsdp_state.FSDPState, "_force_complete_incomplete_states")
