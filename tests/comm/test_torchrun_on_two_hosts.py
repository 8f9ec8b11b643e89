"""`torchrun --nnodes 2` for real, in two network namespaces that are joined by a virtual cable.

Run as a script, this file is what the ranks do.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import BF16, FP32, Twins, assert_same, batch, batch_loss, score
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from toys import Experts

from fsdpc import MixedPrecisionPolicy
from fsdpc._comm.comm import comm_of

TESTS = Path(__file__).parents[1]
DEMO = TESTS.parent / "examples" / "train_gpt.py"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples; nothing else is in the namespaces


def inside(host, *command):
    options = ["--preserve-credentials", "--user", "--net", "--uts", "--mount"]
    return ["nsenter", f"--target={host.pid}", *options, *map(str, command)]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Two processes, each of which keeps a host's namespaces alive until its input is closed."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"needs the program {missing[0]}, to make network namespaces")
    folder = tmp_path_factory.mktemp("hosts")

    def run(command):
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            pytest.skip(f"cannot set up network namespaces here: {result.stderr.strip()}")

    def start(command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*command, "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        holder = cleanup.enter_context(subprocess.Popen(command, text=True, **pipes))
        if not holder.stdout.readline():
            pytest.skip(f"network namespaces are not permitted: {holder.stderr.read().strip()}")
        return holder

    with contextlib.ExitStack() as cleanup:
        first = start(["unshare", "--user", "--map-root-user"])
        second = start(inside(first, "unshare"))
        cable = ["cable", "type", "veth", "peer", "name", "cable", "netns", second.pid]
        run(inside(first, "ip", "link", "add", *cable))
        for number, host in enumerate((first, second)):
            # As Debian has it, a host's own name stands for a loopback address.
            names = folder / f"names{number}"
            names.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 host{number}\n"
                f"{ADDRESSES[1 - number]} host{1 - number}\n"
            )
            script = (
                f"hostname host{number} && mount --bind {names} /etc/hosts && "
                f"ip address add {ADDRESSES[number]}/24 dev cable && "
                "ip link set lo up && ip link set cable up"
            )
            run(inside(host, "sh", "-c", script))
        yield first, second


def torchrun(hosts, ranks_per_host, folder, script, *args):
    """What the first host printed. Both must end well."""
    paths = [TESTS / "support", TESTS, TESTS.parent, *filter(None, [os.getenv("PYTHONPATH")])]
    env = {name: value for name, value in os.environ.items() if not name.startswith("FSDPC_")}
    env |= {"GLOO_SOCKET_IFNAME": "cable", "PYTHONPATH": os.pathsep.join(map(str, paths))}
    logs = [folder / f"host{number}.log" for number in range(2)]
    with contextlib.ExitStack() as cleanup:
        launchers = []
        for number, (host, log) in enumerate(zip(hosts, logs, strict=True)):
            command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={number}", f"--nproc-per-node={ranks_per_host}"]
            command += ["--master-addr=host0", "--master-port=29500", script, *args]
            output = cleanup.enter_context(log.open("w"))
            launcher = subprocess.Popen(
                inside(host, *command), env=env, stdout=output, stderr=subprocess.STDOUT
            )
            launchers.append(cleanup.enter_context(launcher))
            cleanup.callback(launcher.terminate)  # which torchrun passes on to its ranks
        deadline = time.monotonic() + 300
        while None in (codes := [each.poll() for each in launchers]) and not any(codes):
            assert time.monotonic() < deadline, "\n".join(log.read_text() for log in logs)
            time.sleep(0.1)
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
    return logs[0].read_text()


@pytest.mark.slow
def test_ranks_on_two_hosts_train_exactly(hosts, tmp_path):
    assert "transports: c10d\n" in torchrun(hosts, 1, tmp_path, __file__)


@pytest.mark.slow
def test_shards_stay_within_a_host_and_replicas_cross(hosts, tmp_path):
    output = torchrun(hosts, 2, tmp_path, __file__)
    assert "transports: c10d\n" in output
    assert "transports: c10d shm\n" in output


@pytest.mark.slow
def test_the_demo_learns_on_two_hosts_as_on_fsdp2(hosts, tmp_path):
    args = [DEMO, "--device", "cpu", "--dtype", "fp32", "--steps", "8", "--sample", "10"]
    ours, theirs = (
        torchrun(hosts, 1, tmp_path, *args, "--impl", impl) for impl in ("fsdpc", "torch")
    )

    def losses(output):
        return [float(loss) for loss in re.findall(r"^step .* loss (\S+)", output, re.M)]

    first, last = losses(ours)
    assert last < first - 0.5
    assert [first, last] == pytest.approx(losses(theirs), abs=2e-4)
    assert "fsdpc.fully_shard on cpu, world size 2" in ours


# ---- On the ranks


def layers():
    return nn.Sequential(nn.Linear(8, 301), nn.Linear(301, 1001), nn.Linear(1001, 3))


def report(mesh):
    transports = [comm_of(g, torch.device("cpu")).core.transport for g in mesh.get_all_groups()]
    if dist.get_rank() == 0:
        print("transports:", *transports, flush=True)


def train_sharded(mesh, rank, world):
    policy = MixedPrecisionPolicy(BF16, FP32)
    twins = Twins(layers, rank, world).shard("1", "2", "", mesh=mesh, mp_policy=policy)
    twins.train()
    twins.train(steps=2, microbatches=2)
    want = twins.oracle.replica(rank)(batch(rank, 0)).detach()
    with torch.no_grad():
        assert_same(twins.model(batch(rank, 0)), want)
    twins.train(steps=1)
    experts = Twins(Experts, rank, world).shard("experts.0", "experts.1", "", mesh=mesh)
    for step in range(6):  # at first alike, so that the ranks follow a schedule
        picks = [[0, 1] if step < 5 else [r % 2] for r in range(world)]
        experts.train(lambda m, r, i, picks=picks: score(m(batch(r, i), picks[r])), steps=1)
    report(mesh)


def train_replicated(mesh, rank, world):
    twins = Twins(layers, rank, world).shard("1", "2", "", mesh=mesh)
    for index in range(4):
        batch_loss(twins.model, rank, index).backward()
        twins.oracle.backward(batch_loss, index)
        for name, p in twins.oracle.model.named_parameters():
            # The sum over the hosts comes second, so its order is not the oracle's.
            assert_same(twins.shards[name].grad.full_tensor(), p.grad, name, tolerance=2e-6)
    report(mesh)


def main():
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    flat = init_device_mesh("cpu", (world,))
    grid = init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("replicas", "shards"))
    # A job on NCCL does not set this, and fsdpc must find the way between the hosts by itself.
    del os.environ["GLOO_SOCKET_IFNAME"]
    train_sharded(flat, rank, world)
    if world > 2:
        train_replicated(grid, rank, world)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
