"""`python -m fsdpc check`: it passes where all is right, and names the stage where it is not."""

import argparse
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from doubles.build import library
from ranks import on_ranks
from test_torchrun_on_two_hosts import hosts, torchrun  # noqa: F401
from torch.autograd import DeviceType
from torch.distributed.device_mesh import init_device_mesh

from fsdpc._check import cards, command, oracle, processes, steps, timing, training
from fsdpc._check.rank import Rank
from fsdpc._check.results import Case, Figure, Outcome, Result, WrongValue, verdict
from fsdpc._check.stages import STAGES, Assignment

TESTS = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
PATIENT = ["--limit=600", "--deadline=3000"]  # for a busy machine


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [TESTS.parent, TESTS.parents[1]])))


@pytest.fixture
def check(monkeypatch, capsys, tmp_path):
    """Runs the command here, on workers with check_worker.py's settings. None may outlive it."""

    def run(*arguments, **settings):
        if "doubles" in settings:
            library()
        settings = json.dumps({"folder": str(tmp_path), **settings})
        worker = [sys.executable, str(TESTS / "check_worker.py"), settings]
        monkeypatch.setattr(processes, "WORKER", worker)
        command.add_options(parser := argparse.ArgumentParser())
        status = command.run(parser.parse_args(["--json", *PATIENT, *arguments]))
        assert [pid for pid in workers_in(tmp_path) if is_running(pid)] == []
        printed = capsys.readouterr()
        report = json.loads(printed.out)
        assert report["passed"] == (status == 0)
        return status, by_name(report["stages"]), printed.err

    return run


def workers_in(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def statuses(stages):
    return {name: stage["status"] for name, stage in stages.items()}


def figures(stage, case):
    return by_name(by_name(stage["cases"])[case]["figures"])


def errors(stage):
    return {case["name"]: case["error"] for case in stage["cases"] if case["error"]}


# ---- Where all is right


@pytest.mark.slow
def test_under_torchrun_each_kind_of_stage_passes_on_the_cpu(tmp_path):
    names = ["kernels", "ranks", "step-fake"]
    arguments = ["-m", "fsdpc", "check", "--json", *PATIENT, "--only", *names]
    done = subprocess.run([*TORCHRUN, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    stages = by_name(json.loads(done.stdout)["stages"])  # so only one rank has printed
    assert statuses(stages) == dict.fromkeys(names, "passed")
    assert {"shm, bf16", "shm with overlap, fp32", "c10d, fp32"} < set(
        by_name(stages["ranks"]["cases"])
    )
    assert figures(stages["ranks"], "the first gather")["transport"]["value"] == "shm"
    assert done.stderr.count("Passed: every value") == 1


@pytest.mark.slow
def test_four_ranks_on_two_hosts_pass(hosts, tmp_path):  # noqa: F811
    output = torchrun(hosts, 2, tmp_path, "-m", "fsdpc", "check", *PATIENT, "--only", "ranks")
    assert "ranks (training together): passed" in output
    assert "transport c10d" in output and "two replicas" in output and "shm" not in output


@pytest.mark.slow
def test_the_paths_for_a_card_pass_on_the_doubles(check):
    status, stages, text = check(doubles={"timing": "shuffled"})
    assert (status, statuses(stages)) == (0, dict.fromkeys(STAGES, "passed")), text
    ways = {name.partition(",")[0] for name in by_name(stages["ranks"]["cases"])}
    assert {"nccl direct", "nccl packed", "nccl on a Gloo group", "c10d"} < ways
    assert figures(stages["ranks"], "the first gather")["transport"]["value"] == "nccl"
    assert "a full card" in by_name(stages["one-rank"]["cases"])
    assert "fsdpc-adamw, packed" in by_name(stages["step-ranks"]["cases"])
    assert "compute stream" in figures(stages["step-fake"], "fsdpc, profiled")
    assert figures(stages["kernels"], "AdamW in bf16")["share of the copy"]["target"]
    assert figures(stages["step-one"], "fsdpc")["share of FSDP2's host time"]["target"]


# ---- Wrong values


SUMS = ["sum bf16 into fp32", "sum in bf16", "sum in bf16, kept in fp32", "sum fp32 onto fp32"]


@pytest.mark.parametrize(
    ("kernel", "cases"),
    [
        ("pack", ["pack fp32 as bf16", "copy bytes"]),
        pytest.param("sum", SUMS, marks=pytest.mark.slow),
    ],
)
def test_a_wrong_kernel_fails_its_cases_alone(check, kernel, cases):
    status, stages, text = check("--only", "kernels", doubles={"wrong": kernel})
    assert status == 1
    assert list(errors(stages["kernels"])) == cases
    assert text.endswith("FAILED: kernels\n")


@pytest.mark.slow
def test_a_wrong_collective_fails_its_transport_alone(check):
    status, stages, text = check("--only", "ranks", doubles={"wrong": "reduce-scatter"})
    assert status == 1
    assert "wrong result" in errors(stages["ranks"])["nccl direct, fp32"]
    assert figures(stages["ranks"], "c10d, fp32")["largest error"]["value"] < 1e-4
    assert text.endswith("FAILED: ranks\n")


def spoil(step, part, change):
    tensors = getattr(step, part)
    name = "blocks.1.up.weight"
    return dataclasses.replace(step, **{part: tensors | {name: change(tensors[name])}})


@on_ranks(3)
def test_the_oracle_accepts_right_steps_and_sees_small_faults(rank, world):
    me = SimpleNamespace(rank=rank, world=world, device=torch.device("cpu"))
    mesh, recipe = init_device_mesh("cpu", (world,)), training.Recipe()
    first, second, third = training.train(me, mesh, recipe)
    assert oracle.judge(me, mesh, recipe, [first, second, third]) < 1e-5
    for part, change, message in [
        ("gradients", lambda g: g.bfloat16().float(), "in step 2, the gradient of blocks.1.up"),
        ("gradients", lambda g: g * torch.nan, "is off by nan"),
        ("gradients", torch.Tensor.double, "is torch.float64"),
        ("after", lambda _: second.before["blocks.1.up.weight"], "after step 2, blocks.1.up"),
    ]:
        with pytest.raises(WrongValue, match=message):
            oracle.judge(me, mesh, recipe, [first, spoil(second, part, change)])


@on_ranks(1)
def test_in_bf16_the_oracle_sees_one_stale_weight(rank, world):
    me = SimpleNamespace(rank=rank, world=world, device=torch.device("cpu"))
    mesh, recipe = init_device_mesh("cpu", (world,)), training.Recipe(torch.bfloat16)
    first, second, _ = training.train(me, mesh, recipe)
    stale = spoil(second, "before", lambda _: first.before["blocks.1.up.weight"])
    with pytest.raises(WrongValue, match="in step 2"):
        oracle.judge(me, mesh, recipe, [first, stale])


# ---- Processes that hang or die


@pytest.mark.parametrize(
    ("fault", "fate"),
    [
        ("crash", "was killed by signal 9 (Killed), in the case 'all-reduce"),
        pytest.param("quit", "exited with status 0, in the case 'all-", marks=pytest.mark.slow),
        pytest.param("crash at exit", "exited with status 3, at exit", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_dies_fails_its_stage(check, fault, fate):
    status, stages, text = check("--only", "collective", "ranks", fault=fault)
    assert (status, statuses(stages)) == (1, {"collective": "failed", "ranks": "not run"})
    assert f"rank 1 {fate}" in text
    assert text.endswith("FAILED: collective, ranks\n")


@pytest.mark.parametrize("fault", ["hang", pytest.param("deaf", marks=pytest.mark.slow)])
def test_a_hang_ends_at_the_limit(check, fault, monkeypatch, tmp_path):
    def clock():  # which jumps past the limit once the rank hangs
        return time.monotonic() + 600 * (tmp_path / "hanging").exists()

    monkeypatch.setattr(processes, "monotonic", clock)
    status, stages, text = check("--only", "collective", fault=fault)
    assert (status, statuses(stages)) == (1, {"collective": "failed"})
    assert "rank 1 was still running after 600 s, in the case 'all-reduce" in text
    assert (" in hang\n" in text) == (fault == "hang")  # its stack


def command_with_fault(fault, folder):
    """Python's arguments for the whole command, on workers that meet a fault."""
    settings = json.dumps({"folder": str(folder), "fault": fault})
    (script := folder / "command.py").write_text(
        "import runpy; from fsdpc._check import processes\n"
        f"processes.WORKER[1:] = {[str(TESTS / 'check_worker.py'), settings]}\n"
        "runpy.run_module('fsdpc', run_name='__main__')"
    )
    return [script, "check", *PATIENT, "--only", "collective"]


@pytest.mark.slow
def test_under_torchrun_the_first_rank_reports_anothers_death(tmp_path):
    arguments = [*TORCHRUN, *command_with_fault("quit", tmp_path)]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode != 0
    assert "rank 1 exited with status 0, in the case" in done.stdout
    assert "still running" not in done.stdout and done.stdout.endswith("FAILED: collective\n")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_no_worker_outlives_the_command(number, tmp_path):
    arguments = [sys.executable, *command_with_fault("deaf", tmp_path)]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(arguments, env=environment) as process:
        while process.poll() is None and not (tmp_path / "hanging").exists():
            time.sleep(0.1)
        process.send_signal(number)
    assert process.returncode == (130 if number == signal.SIGTERM else -number)
    assert len(workers_in(tmp_path)) == 2
    for _ in range(600):
        if not any(map(is_running, workers_in(tmp_path))):
            return
        time.sleep(0.1)
    pytest.fail("a worker is still running")


# ---- Which stages run


@pytest.fixture
def stages_run(monkeypatch):
    """Records each stage in place of running it. Those that the test adds to `failing` fail."""
    seen = SimpleNamespace(calls={}, failing=set(), clock=0.0)

    def run_stage(job, stage, backend, seconds, folder):
        seen.calls[stage.name] = (job.ranks_for(stage.who), backend, seconds)
        seen.clock += 100
        return [Outcome(0, [], "exited with status 1" if stage.name in seen.failing else None, "")]

    monkeypatch.setattr(command, "run_stage", run_stage)
    monkeypatch.setattr(command, "monotonic", lambda: seen.clock)
    return seen


def test_on_one_card_two_ranks_prove_values_and_are_not_timed(check, stages_run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    status, stages, _ = check()
    assert (status, stages["step-ranks"]["status"]) == (0, "skipped")
    assert stages_run.calls["kernels"][:2] == ([0], "nccl")
    assert stages_run.calls["ranks"][:2] == ([0, 1], "nccl")


def test_on_several_cards_each_is_checked_and_one_is_timed_alone(check, stages_run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert check()[0] == 0
    ranks = {name: call[0] for name, call in stages_run.calls.items()}
    assert ranks == {n: [0] if n in ("step-one", "step-fake") else [0, 1, 2] for n in STAGES}


def test_where_torchs_nccl_fails_the_check_goes_on_with_gloo(check, stages_run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    stages_run.failing = {"kernels", "collective"}
    status, _, text = check()
    assert status == 1 and text.endswith("FAILED: kernels, collective, step-ranks\n")
    assert "the fault is the machine's" in text
    assert [call[1] for call in stages_run.calls.values()] == ["nccl"] * 4 + ["gloo"] * 3


@pytest.mark.parametrize(("world", "transport"), [(1, None), (2, "c10d")])
def test_without_nccl_a_rank_that_is_alone_keeps_the_tuned_path(world, transport, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("fsdpc._check.rank.take_card", lambda *_: torch.device("cpu"))
    Rank(Assignment("", "cuda", "gloo", 0, world, 0, world, "", "", 1.0, "", 0))
    assert os.environ.get("FSDPC_TRANSPORT") == transport


def test_the_deadline_shortens_a_limit_and_what_it_leaves_out_has_not_passed(check, stages_run):
    status, stages, _ = check("--limit=120", "--deadline=250")
    assert [call[2] for call in stages_run.calls.values()] == [120, 120, 50]
    assert (status, [*statuses(stages).values()]) == (1, ["passed"] * 3 + ["not run"] * 5)


def test_asking_for_a_gpu_that_is_not_there_checks_nothing(check, stages_run):
    with pytest.raises(ValueError, match="finds no GPU, so nothing was checked"):
        check("--device=cuda")
    assert stages_run.calls == {}


@pytest.mark.parametrize("option", ["--ranks=1", "--limit=0", "--deadline=nan", "--only=all"])
def test_a_bad_option_is_a_usage_error(check, option, capsys):
    with pytest.raises(SystemExit, match="2"):
        check(option)
    assert f"argument {option.partition('=')[0]}:" in capsys.readouterr().err


@pytest.mark.parametrize(("gpus", "only_host"), [(4, True), (2, True), (2, False)])
def test_ranks_pose_as_hosts_only_where_they_share_a_card(gpus, only_host, monkeypatch):
    current = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert [cards.take_card(3, 4, only_host)] == current == [torch.device("cuda", 3 % gpus)]
    assert ("NCCL_HOSTID" in os.environ) == (gpus == 2)
    assert ("NCCL_SOCKET_IFNAME" in os.environ) == (gpus == 2 and only_host)


# ---- Figures


def test_a_missed_target_is_shown_and_is_no_failure():
    seconds = {"baseline": 0.002, "fsdp2": 0.012, "fsdpc": 0.006, "fsdpc-adamw": 0.003}
    measures = {name: steps.Measure([], 0.5, host, 2**21) for name, host in seconds.items()}
    cases = [Case(name, steps.describe(name, measures, on_card=True)) for name in measures]
    result = Result.of("step", "", 1.0, [Outcome(0, cases, None, "")])
    assert "host time 50% (target a third or less: MISSED), of what it adds" in str(result)
    assert "host time 25% (target a third or less: met)" in str(result)
    assert cases[2].figures[-1].value == pytest.approx(40)
    assert cases[1].figures[:2] == [Figure("step", 500, "ms"), Figure("peak", 2, "MiB")]
    assert verdict([result]).endswith("is right. Speed targets met: 1 of 2.")


def test_an_error_on_any_rank_fails_the_case():
    outcomes = [Outcome(rank, [Case("a", [], rank and "wrong")], None, "") for rank in (2, 0, 1)]
    result = Result.of("ranks", "", 1.0, outcomes)
    assert (result.status, result.cases[0].error) == ("failed", "rank 1: wrong")


def test_a_slow_card_and_the_first_traceback_are_shown_whichever_rank_has_them():
    def outcome(rank):
        share = Figure("share", 90 - 10 * rank, "%", "85% or more", rank == 0)
        failed = [Case(name, [], "Error", f"trace of {name}") for name in "bc" if rank]
        return Outcome(rank, [Case("a", [share]), *failed], None, "")

    text = str(Result.of("kernels", "", 1.0, [outcome(rank) for rank in range(3)]))
    assert "on rank 1, share 80% (target 85% or more: MISSED)" in text
    assert text.endswith("In the case 'b':\n    | trace of b")


@on_ranks(2)
def test_the_slowest_rank_decides_how_many_steps_are_timed(rank, world):
    me = SimpleNamespace(world=world, device=torch.device("cpu"))
    steps.TURNS["cpu"] = 15
    turns = [steps.affordable_turns(me, slow if rank else 0.01) for slow in (0.02, 0.3, 9.0)]
    assert turns == [15, 5, 3]


def test_the_compute_stream_is_the_busiest_and_annotations_do_not_count(monkeypatch):
    from torch.autograd.profiler_util import FunctionEvent

    def event(stream, microseconds, device=DeviceType.CUDA, **more):
        where = {"device_type": device, "device_resource_id": stream}
        return FunctionEvent(0, "", 0, 0, microseconds, **where, **more)

    events = [event(7, 30), event(9, 50), event(7, 40), event(7, 900, is_user_annotation=True)]
    events.append(event(1, 800, DeviceType.CPU))
    monkeypatch.setattr(torch.profiler.profile, "start", lambda self: None)
    monkeypatch.setattr(torch.profiler.profile, "stop", lambda self: None)
    monkeypatch.setattr(torch.profiler.profile, "events", lambda self: events)
    assert timing.busiest_stream_seconds(lambda: None, lambda: None) == pytest.approx(70e-6)
