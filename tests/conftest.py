"""Settings that must be in place before any test imports torch, and the choice of backends."""

import collections
import hashlib
import os
import random
import time
import zlib

import backends
import pytest
from hypothesis import HealthCheck, settings

# Ranks are forked from this process. Neither an OpenMP pool nor the threads that autograd starts
# for each visible GPU survive a fork, so it must never have either.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

EVERYDAY_CASES = 3  # of each training test
GROUPS = {
    "all": backends.WITHOUT_A_CARD,
    "doubles": tuple(name for name in backends.ALL if backends.BACKENDS[name].device == "double"),
    "cards": tuple(name for name in backends.ALL if name not in backends.WITHOUT_A_CARD),
}

pytest.register_assert_rewrite("oracle", "ranks")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        help=f"run only the tests of these backends, joined by commas: {', '.join(backends.ALL)};"
        " or doubles, or cards, or all for those that need no card. By default the training"
        " suite runs on shm",
    )
    parser.addoption(
        "--slow",
        action="store_true",
        help="also run the tests marked slow, every case of the training suite on shm, and a"
        " sample of it on the other backends",
    )
    parser.addoption(
        "--cases",
        type=int,
        help="run at most this many cases of each training test on each backend",
    )
    parser.addoption(
        "--seed",
        default="",
        help="sample other cases than the usual ones and, with --seconds, in another order",
    )
    parser.addoption(
        "--seconds",
        type=float,
        help="start no test after this long; one case of every test runs before any second case",
    )


def chosen_backends(config):
    """The names that --backend gives, or None without it."""
    option = config.getoption("backend")
    if option is None:
        return None
    return GROUPS.get(option) or tuple(option.split(","))


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): run on each of these backends")
    config.addinivalue_line("markers", "slow: left out of the everyday suite; see --slow")
    names = set(chosen_backends(config) or ())
    if not names <= set(backends.ALL):
        raise pytest.UsageError(
            f"--backend takes one of {', '.join(GROUPS)}, or some of {', '.join(backends.ALL)}"
        )
    if config.getoption("cases") is not None and config.getoption("cases") < 1:
        raise pytest.UsageError("--cases must be at least 1")
    on_cards = names - set(backends.WITHOUT_A_CARD)
    if not on_cards:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif on_cards != names:
        raise pytest.UsageError("--backend cannot mix those that need a card with the others")


def is_portable(node):
    """Whether a test runs on any backend, and names none itself."""
    return node.path.parent.name == "training" and not node.get_closest_marker("backends")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("backends"):
        metafunc.parametrize("backend", marker.args, indirect=True)
    elif is_portable(metafunc.definition):
        metafunc.parametrize("backend", backends.ALL, indirect=True)


@pytest.fixture(autouse=True)
def backend(request, monkeypatch):
    """The backend that this test's ranks run on."""
    chosen = backends.BACKENDS[getattr(request, "param", backends.DEFAULT.name)]
    monkeypatch.setattr(backends, "current", chosen)
    return chosen


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def launches_many_times(item):
    return getattr(item.function, "is_hypothesis_test", False)


def function_of(item):
    return item.nodeid.partition("[")[0]


def by_function(items):
    cases = collections.defaultdict(list)
    for item in items:
        cases[function_of(item)].append(item)
    return cases


def spread_out(cases):
    """In an order that only --seed changes, and in which the first few differ in every way."""

    def place(case):
        if seed := case.config.getoption("seed"):
            return int(hashlib.sha256(f"{seed} {case.nodeid}".encode()).hexdigest(), 16)
        return zlib.crc32(case.nodeid.encode())

    return sorted(cases, key=place)


def sample(items, names, most, one_more):
    """Every case of the tests that are not portable, and some of the others' cases.

    Those are `most` on each backend in `names` and, with `one_more`, one on another backend.
    """
    kept = {item for item in items if not is_portable(item)}
    for cases in by_function(filter(is_portable, items)).values():
        cases = spread_out(cases)
        for name in names:
            kept.update([case for case in cases if backend_of(case) == name][:most])
        if one_more and not launches_many_times(cases[0]):
            others = set(backends.WITHOUT_A_CARD).difference(names)
            kept.update([case for case in cases if backend_of(case) in others][:1])
    return [item for item in items if item in kept]


def pytest_collection_modifyitems(config, items):
    everything = list(items)
    thorough = config.getoption("slow") or any("::" in argument for argument in config.args)
    most = config.getoption("cases")
    if not thorough:
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if names := chosen_backends(config):
        items[:] = sample([item for item in items if backend_of(item) in names], names, most, False)
    elif not any("[" in argument for argument in config.args):  # which asks for one case
        most = most or (None if thorough else EVERYDAY_CASES)
        items[:] = sample(items, [backends.DEFAULT.name], most, thorough)
    if dropped := set(everything).difference(items):
        config.hook.pytest_deselected(items=list(dropped))
    if config.getoption("seconds"):
        turns = {}
        for cases in by_function(items).values():
            turns.update((case, turn) for turn, case in enumerate(spread_out(cases)))
        names = sorted(by_function(items))
        random.Random(config.getoption("seed")).shuffle(names)
        places = {name: place for place, name in enumerate(names)}
        items.sort(key=lambda i: (launches_many_times(i), turns[i], places[function_of(i)]))


STARTED = time.monotonic()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    seconds = item.config.getoption("seconds")
    if seconds and time.monotonic() - STARTED > seconds:
        item.config.hook.pytest_deselected(items=[item])
        return True
    return None


def pytest_sessionfinish(session):
    """A run in which time let nothing pass has shown nothing."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("seconds") and reporter and not reporter.stats.get("passed"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED
