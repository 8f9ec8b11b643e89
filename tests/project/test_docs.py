"""The manual's scripts run, its links lead somewhere, and it names the whole API."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import run_ranks

import fsdpc

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OWN_TESTS = {"libraries.md"}  # its scripts need the optional libraries


def blocks(language, pages):
    """A `python` block is a whole script, and a `py` block a fragment."""
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in pages
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S), 1
        )
    ]


SCRIPTS = blocks("python", [page for page in PAGES if page.name not in OWN_TESTS])


@pytest.mark.parametrize("script", [s for s in SCRIPTS if "import torch" in s.values[0]])
def test_scripts_run_on_two_forked_ranks(script, tmp_path, monkeypatch):
    def body(rank, world):
        import torch.distributed as dist

        dist.init_process_group = lambda *args, **kwargs: None  # the harness has done that
        exec(script, {"__name__": "__main__"})
        return dist.is_initialized()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert run_ranks(body, 2) == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_scripts_run_under_torchrun(script, tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    result = subprocess.run(
        [*launcher, "--nproc-per-node=2", "script.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("fragment", blocks("py", PAGES))
def test_fragments_parse_and_use_only_real_names(fragment):
    compile(fragment, "fragment", "exec")
    assert set(re.findall(r"\bfsdpc\.(\w+)", fragment)) <= {*fsdpc.__all__, "flat"}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page_and_the_api_page_to_every_name():
    readme, api = PAGES[0].read_text(), (ROOT / "docs/api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in fsdpc.__all__ if not re.search(rf"`{name}\b", api)] == []
