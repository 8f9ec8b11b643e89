"""The messages that docs/troubleshooting.md quotes are those in the source."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/troubleshooting.md").read_text()


def literals():
    """Every string in the source, with its pieces joined and `…` for what is filled in."""
    for path in (ROOT / "fsdpc").rglob("*.py"):
        yield from map(text_of, ast.walk(ast.parse(path.read_text())))
    for path in (*(ROOT / "csrc").rglob("*.[ch]"), *(ROOT / "cuda").glob("*.[ch]")):
        joined = re.sub(r'"[\s\\]*(PRI\w+\s*)?"', lambda m: "d" if m[1] else "", path.read_text())
        for string in re.findall(r'"(.*)"', joined):
            yield re.sub(r"%[.*\dlz]*[a-z]", "…", string)


def text_of(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(part) or "…" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def quotes():
    for table in re.findall(r"(?:^\|.*\n)+", PAGE, re.MULTILINE):
        heading, _, *rows = [row.split("|")[1:-1] for row in table.splitlines()]
        for row in rows:
            if heading[0].strip() == "Message":
                yield from re.findall("`(.*?)`", row[0])
            elif heading[0].strip() == "Subject" and "from `fully_shard`" in row[2]:
                yield from re.findall("`(.*?)`", row[2])[:-1]


def test_every_quoted_message_is_in_the_source():
    source, quoted = "\n".join(literals()), list(quotes())
    patterns = {quote: ".*".join(map(re.escape, quote.split("…"))) for quote in quoted}
    assert len(quoted) > 50
    assert [quote for quote in quoted if not re.search(patterns[quote].strip(".*"), source)] == []


def test_every_warning_and_runtime_error_of_the_python_code_is_quoted():
    """Other errors are about an argument, and say all that there is to say."""
    pieces = [max(quote.split("…"), key=len) for quote in quotes()]
    messages = [
        text_of(node.args[0])
        for path in (ROOT / "fsdpc").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("RuntimeError", "warnings.warn")
    ]
    assert [text for text in messages if text and not any(p in text for p in pieces)] == []


def test_the_limits_are_those_of_the_source():
    for file, definition, stated in [
        ("csrc/core/plan.h", "FSDPC_MAX_DIMS 16", "| 16 |"),
        ("csrc/core/plan.c", "MAX_NUMEL ((int64_t)1 << 56)", "| 2^56 |"),
        ("csrc/cpu/cpu.h", "FSDPC_CPU_MAX_TERMS 1024", "| 1024 |"),
    ]:
        assert f"#define {definition}\n" in (ROOT / file).read_text() and stated in PAGE
