"""Check the models of the protocols with SPIN, and that it finds the faults seeded in them."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="needs the SPIN model checker")

ONE_HOST = "RANKS=3 SCHEDULED=0 FAULTS=0"
ACROSS_HOSTS = "RANKS=3 SCHEDULED=3 FAULTS=0"
FAULTY = "RANKS=2 SCHEDULED=2 FAULTS=1"
HYBRID = "LIMIT=1 FOLLOWING=0"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def verify(model, definitions, folder):
    """SPIN's report of an exhaustive search, which ends at the first error."""

    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    shutil.copy(Path(__file__).with_name(f"{model}.pml"), folder)
    run("spin", *(f"-D{definition}" for definition in definitions.split()), "-a", f"{model}.pml")
    run(
        *shlex.split(os.environ.get("CC", "cc")), "-w", "-DSAFETY", "-DNOFAIR", "pan.c", "-o", "pan"
    )
    return run("./pan", "-m200000", "-w22", "-n")


@pytest.mark.parametrize(
    "model, definitions",
    [
        ("rounds", "RANKS=2"),
        ("votes", ONE_HOST),
        ("votes", ACROSS_HOSTS),
        ("votes", FAULTY),
        slow("votes", "RANKS=3 SCHEDULED=0 FAULTS=1"),
        slow("votes", "RANKS=3 SCHEDULED=2 FAULTS=1"),
        slow("votes", "RANKS=2 SCHEDULED=2 FAULTS=2"),
        ("replicas", HYBRID),
        slow("replicas", "LIMIT=2 FOLLOWING=0"),
        slow("replicas", "LIMIT=1 FOLLOWING=2"),
    ],
)
def test_the_protocol_holds_whatever_the_peers_do(model, definitions, tmp_path):
    report = verify(model, definitions, tmp_path)
    assert "errors: 0" in report, report
    assert not re.search("too small|not completed|out of memory", report), report


@pytest.mark.slow
def test_replicas_can_deadlock_if_only_one_of_their_comms_follows_a_schedule(tmp_path):
    report = verify("replicas", "LIMIT=1 FOLLOWING=1", tmp_path)
    assert "pan:1: invalid end state" in report, report


@pytest.mark.parametrize(
    "model, size, bug, symptom",
    [
        ("rounds", "RANKS=2", "ONE_SLOT", "assertion violated.*content"),
        ("rounds", "RANKS=2", "NO_TOPICS", "assertion violated.*content"),
        ("rounds", "RANKS=2", "ARRIVAL_READ_FIRST", "assertion violated.*dead"),
        ("rounds", "RANKS=2", "DEATH_UNSEEN", "assertion violated.*must_fail"),
        ("rounds", "RANKS=2", "UNCOUNTED_SLEEPER", "invalid end state"),
        ("votes", ONE_HOST, "NO_FENCE", "assertion violated.*no_deadlock"),
        ("votes", ONE_HOST, "REDUCTIONS_FIRST", "assertion violated.*phase"),
        slow("votes", ONE_HOST, "UNANIMOUS_FENCE", "assertion violated.*progress"),
        slow("votes", ONE_HOST, "JOIN_UNCHECKED", "assertion violated.*phase"),
        ("votes", ACROSS_HOSTS, "OFFERS_UNCHECKED", "assertion violated.*launches"),
        ("votes", FAULTY, "SEQUENCE_UNCHECKED", "assertion violated.*launches"),
        slow("votes", FAULTY, "FAILURE_COUNTED", "assertion violated.*launches"),
        slow("votes", FAULTY, "SCHEDULE_KEPT", "assertion violated.*launches"),
        slow("votes", FAULTY, "NO_DROP_OUT", "assertion violated.*phase"),
        slow("votes", FAULTY, "STEPS_UNCHECKED", "assertion violated.*mixed"),
        slow("votes", FAULTY, "SCHEDULED_STEPS_UNCHECKED", "assertion violated.*mixed"),
        slow("votes", "RANKS=2 SCHEDULED=0 FAULTS=2", "HALF_EXPLAINED", "assertion.*same_kind"),
        ("replicas", HYBRID, "ROOM_BEFORE_THE_VOTE", "invalid end state"),
        slow("replicas", HYBRID, "STAGES_END_BEFORE_THE_FENCE", "invalid end state"),
        slow("replicas", HYBRID, "NO_REPLICAS_FENCE", "invalid end state"),
    ],
)
def test_a_seeded_bug_is_caught(model, size, bug, symptom, tmp_path):
    report = verify(model, f"{size} BUG_{bug}", tmp_path)
    assert re.search(f"pan:1: {symptom}", report), report
