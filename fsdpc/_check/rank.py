"""What a stage's function works with: its device, its process group, and the record of cases."""

import contextlib
import dataclasses
import datetime
import json
import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fsdpc._check.cards import take_card
from fsdpc._check.results import Case, Figure, WrongValue
from fsdpc._check.stages import Assignment
from fsdpc._compat import devices
from fsdpc._settings import transport_settings


class Rank:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = told = assignment
        self.rank, self.world, self.local_world = told.rank, told.world, told.local_world
        self.on_one_host = told.local_world == told.world
        self.on_card = told.device == "cuda"
        self._timeout = datetime.timedelta(seconds=told.timeout)
        self._store: dist.Store = dist.HashStore()

        for name in transport_settings():  # the check tries each value by itself
            os.environ.pop(name, None)
        os.environ["LOCAL_WORLD_SIZE"] = str(told.local_world)
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # fp32's tolerance has no room for it
        os.environ.setdefault("NCCL_DEBUG", "WARN")
        if self.on_one_host:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        self.device = torch.device("cpu")
        if self.on_card:
            self.device = take_card(told.local_rank, told.local_world, self.on_one_host)
        self.module = torch.get_device_module(self.device)

        self.has_nccl = devices.nccl_library(self.device) is not None
        if self.on_card and told.backend != "nccl" and self.world > 1:  # it has failed torch itself
            self.has_nccl = False
            os.environ["FSDPC_TRANSPORT"] = "c10d"

    # ---- Process groups

    def join(self) -> DeviceMesh:
        """Start the default process group as a training script does, and give a mesh on it."""
        self.note("in init_process_group")
        told = self._assignment
        if self.world > 1:
            self._store = dist.PrefixStore(told.key, _open_store(told.store, self._timeout))
            self._store.set_timeout(self._timeout)
        dist.init_process_group(
            told.backend,
            store=dist.PrefixStore("group", self._store),
            rank=self.rank,
            world_size=self.world,
            timeout=self._timeout,
            device_id=self.device if told.backend == "nccl" and self.world > 1 else None,
        )
        return self.mesh_on(dist.group.WORLD)

    def mesh_on(self, group: Any) -> DeviceMesh:
        return DeviceMesh.from_group(group, self.device.type)

    def new_mesh(self, backend: str | None = None) -> DeviceMesh:
        """All ranks again, on a group of their own, for which fsdpc chooses a transport afresh."""
        return self.mesh_on(dist.new_group(backend=backend, timeout=self._timeout))

    def meet(self, point: str) -> None:
        """Wait until every rank has come to a point, once for each name, without a collective."""
        if self._store.add(f"at/{point}", 1) == self.world:
            self._store.set(f"past/{point}", "")
        self._store.wait([f"past/{point}"], 2 * self._timeout)

    # ---- The journal

    def note(self, place: str) -> None:
        """Say where this process is, in words that can follow "it crashed"."""
        self._write(place)

    @contextlib.contextmanager
    def case(self, name: str) -> Iterator[list[Figure]]:
        """Collective. An exception fails the case, and the ranks go on to the next together."""
        self.note(f"in the case '{name}'")
        case = Case(name)
        try:
            yield case.figures
            self.module.synchronize()
        except WrongValue as error:
            case.error = str(error)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            case.error, case.trace = f"{type(error).__name__}: {first_line}", traceback.format_exc()
        self._write(dataclasses.asdict(case))
        self.meet(f"the end of {name}")

    def _write(self, entry: object) -> None:
        with open(self._assignment.journal, "a") as journal:
            journal.write(f"{json.dumps(entry)}\n")


@contextlib.contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _open_store(address: str, timeout: datetime.timedelta) -> dist.Store:
    if os.path.isabs(address):
        return dist.FileStore(address, -1)  # for any number of users
    host, _, port = address.rpartition(":")
    return dist.TCPStore(host, int(port), is_master=False, timeout=timeout)
