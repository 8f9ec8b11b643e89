"""Tensors into and out of the extension."""

import gc
import os
import shlex
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from fsdpc import _C

FIELDS = {
    ("fsdpc_dl_tensor", "DLTensor"): "data device.device_type device.device_id ndim dtype.code "
    "dtype.bits dtype.lanes shape strides byte_offset",
    ("fsdpc_dl_managed", "DLManagedTensorVersioned"): "version.major version.minor manager_ctx "
    "deleter flags dl_tensor",
    ("fsdpc_dl_legacy", "DLManagedTensor"): "dl_tensor manager_ctx deleter",
    ("fsdpc_dl_exchange", "DLPackExchangeAPI"): "header.version header.prev_api "
    "managed_tensor_allocator managed_tensor_from_py_object_no_sync "
    "managed_tensor_to_py_object_no_sync dltensor_from_py_object_no_sync current_work_stream",
}

DTYPES = [
    *["float64", "float32", "bfloat16", "float16", "complex128", "complex64", "bool"],
    *["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float8_e4m3fn", "float8_e5m2"],
]


def test_our_structures_have_the_layout_of_torchs_header():
    checks = [
        "FSDPC_DLPACK_MAJOR == DLPACK_MAJOR_VERSION",
        "FSDPC_DLPACK_CPU == (int)kDLCPU",
        "FSDPC_DLPACK_PINNED == (int)kDLCUDAHost",
        "FSDPC_DLPACK_READ_ONLY == DLPACK_FLAG_BITMASK_READ_ONLY",
    ]
    for (ours, theirs), fields in FIELDS.items():
        checks.append(f"sizeof({ours}) == sizeof({theirs})")
        for field in fields.split():
            checks.append(f"offsetof({ours}, {field}) == offsetof({theirs}, {field})")
            checks.append(f"sizeof((({ours} *)0)->{field}) == sizeof((({theirs} *)0)->{field})")
    source = '#include <ATen/dlpack.h>\n#include "python/dlpack.h"\n'
    source += "".join(f'_Static_assert({check}, "{check}");\n' for check in checks)
    includes = [Path(torch.__file__).parent / "include", Path(__file__).parents[2] / "csrc"]
    command = [*shlex.split(os.environ.get("CC", "cc")), "-fsyntax-only", "-xc", "-"]
    command += [f"-I{path}" for path in includes]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_the_extension_does_not_link_torch():
    needed = subprocess.run(["ldd", _C.__file__], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed and "libtorch" not in needed and "libc10" not in needed


def lone_unit(*tensors, trainable=False):
    """A unit on one rank, planned for `tensors`."""
    group = _C.Comm(_C.Device(None), 0, (0,), bytes, float)
    group.meet_nearby()
    group.connect_nearby()
    unit = _C.Bucket(group, "unit", None, None)
    dtypes = [str(t.dtype).removeprefix("torch.") for t in tensors]
    specs = [
        (f"p{i}", tuple(t.shape), 0, dtypes[i], None, trainable) for i, t in enumerate(tensors)
    ]
    unit.plan(tuple(specs))
    return unit


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_comes_back_as_it_went_in(dtype):
    tensor = torch.arange(6).remainder(5).to(getattr(torch, dtype)).view(2, 3)
    (capsule,) = lone_unit(tensor).adopt((tensor,))
    back = torch.from_dlpack(capsule)
    assert (back.dtype, back.shape, back.stride()) == (tensor.dtype, (2, 3), (3, 1))
    assert torch.equal(back.view(torch.uint8), tensor.view(torch.uint8))


def test_shards_are_aligned_neighbours_with_storages_of_their_own():
    tensors = (torch.ones(3), torch.ones(5, dtype=torch.bfloat16), torch.ones(20))
    shards = [torch.from_dlpack(capsule) for capsule in lone_unit(*tensors).adopt(tensors)]
    assert shards[0].data_ptr() % 64 == 0
    assert [shard.data_ptr() - shards[0].data_ptr() for shard in shards] == [0, 64, 128]
    assert [shard.untyped_storage().nbytes() for shard in shards] == [12, 10, 80]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("consume", [torch.from_dlpack, lambda capsule: capsule])
def test_a_buffer_lives_exactly_as_long_as_its_last_export(consume):
    big = 64 << 20  # so large that freeing it gives the pages back at once
    tensors = (torch.ones(big, dtype=torch.uint8), torch.ones(4))
    gc.collect()
    before = resident_bytes()
    exports = [consume(capsule) for capsule in lone_unit(*tensors).adopt(tensors)]
    del exports[0]
    assert resident_bytes() - before > big / 2
    del exports[0]
    assert resident_bytes() - before < big / 2


def test_borrowing_leaves_reference_counts_alone():
    tensor, gathered = torch.ones(16), torch.empty(64, dtype=torch.uint8)
    unit = lone_unit(tensor, trainable=True)
    before = sys.getrefcount(tensor), sys.getrefcount(gathered)
    unit.adopt((tensor,))
    unit.holds((tensor,))
    unit.gather(_C.GATHER_FOR_USER, gathered)
    unit.start_reduction((tensor,))
    unit.finish_reduction((None,))
    unit.start_reduction((tensor,))
    unit.reset(False)
    assert (sys.getrefcount(tensor), sys.getrefcount(gathered)) == before


def test_an_open_reduction_keeps_the_gradients_that_it_has_yet_to_read():
    unit = lone_unit(torch.ones(16), trainable=True)
    gradient = torch.full((16,), 3.0)
    alive = weakref.ref(gradient)
    unit.start_reduction((gradient,))
    del gradient
    assert alive() is not None
    ((_, capsule),) = unit.finish_reduction((None,))
    assert alive() is None and torch.from_dlpack(capsule).tolist() == [3.0] * 16


def freed():
    tensor = torch.ones(2, 3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "make, error, message",
    [
        (lambda: [1.0], TypeError, "the shard of p0 must be a tensor, not list"),
        (lambda: torch.ones(3, 2), ValueError, r"has shape \(3, 2\), but must have \(2, 3\)"),
        (lambda: torch.ones(2, 3).half(), ValueError, "is float16, but must be float32"),
        (lambda: torch.ones(3, 2).t(), ValueError, "not contiguous"),
        (lambda: torch.ones(2, 3, device="meta"), (BufferError, RuntimeError), "(?i)meta"),
        (freed, ValueError, "storage was freed"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(make, error, message):
    unit = lone_unit(torch.ones(2, 3))
    assert not unit.holds((make(),))
    with pytest.raises(error, match=message):
        unit.adopt((make(),))


def test_a_gather_needs_room_for_the_whole_unit():
    unit = lone_unit(torch.ones(16))
    unit.adopt((torch.ones(16),))
    with pytest.raises(ValueError, match=r"has shape \(63,\), but must have \(64,\)"):
        unit.gather(_C.GATHER_FOR_USER, torch.empty(63, dtype=torch.uint8))
