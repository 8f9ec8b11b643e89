"""What the stages find, and how it reads as text."""

import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

_SHOWN_LINES = 40  # of a failed rank's output

# Skipped stages make no sense on this machine. Those that were not run do, so they fail the check.
Status = Literal["passed", "failed", "skipped", "not run"]


class WrongValue(Exception):
    """A result differs from the oracle's."""


@dataclass
class Figure:
    name: str
    value: float | str
    unit: str = ""
    target: str | None = None
    met: bool | None = None

    def __str__(self) -> str:
        value = self.value
        if not isinstance(value, str):
            value = f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
        text = f"{self.name} {value}{'' if self.unit in ('', '%') else ' '}{self.unit}"
        verdict = "met" if self.met else "MISSED"
        return f"{text} (target {self.target}: {verdict})" if self.target else text


@dataclass
class Case:
    name: str
    figures: list[Figure] = field(default_factory=list)
    error: str | None = None
    trace: str = ""  # of an exception

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Case":
        figures = [Figure(**each) for each in fields["figures"]]
        return cls(fields["name"], figures, fields["error"], fields["trace"])

    @property
    def has_missed(self) -> bool:
        return any(figure.met is False for figure in self.figures)


@dataclass
class Outcome:
    """One process's part in a stage."""

    rank: int
    cases: list[Case]
    fate: str | None  # unless it exited normally, or was stopped because another had failed
    output: str  # its end, if anything went wrong

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "Outcome":
        cases = [*map(Case.parse, fields["cases"])]
        return cls(fields["rank"], cases, fields["fate"], fields["output"])


@dataclass
class Result:
    name: str
    title: str
    status: Status
    seconds: float = 0.0
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    output: dict[int, str] = field(default_factory=dict)  # by rank

    @classmethod
    def of(cls, name: str, title: str, seconds: float, outcomes: list[Outcome]) -> "Result":
        """A case is told by the first rank that had an error or missed a target, if any did."""
        result = cls(name, title, "passed", round(seconds, 1))
        cases: dict[str, Case] = {}
        for outcome in sorted(outcomes, key=lambda outcome: outcome.rank):
            for case in outcome.cases:
                merged = cases.setdefault(case.name, Case(case.name, case.figures))
                if case.error and not merged.error:
                    merged.error, merged.trace = f"rank {outcome.rank}: {case.error}", case.trace
                if case.has_missed and not merged.has_missed:
                    merged.figures = [Figure("on rank", outcome.rank), *case.figures]
            if outcome.fate:
                result.notes.append(f"rank {outcome.rank} {outcome.fate}")
            if outcome.fate or any(case.error for case in outcome.cases):
                result.status = "failed"
                result.output[outcome.rank] = outcome.output
        result.cases = list(cases.values())
        return result

    def __str__(self) -> str:
        status = self.status.upper() if self.has_failed else self.status
        took = f" in {self.seconds:.0f} s" if self.status in ("passed", "failed") else ""
        lines = [f"{self.name} ({self.title}): {status}{took}"]
        width = max((len(case.name) for case in self.cases), default=0)
        for case in self.cases:
            found = f"FAILED on {case.error}" if case.error else ", ".join(map(str, case.figures))
            lines.append(f"  {case.name:<{width}}  {found or 'right'}")
        lines += [f"  {note}" for note in self.notes]
        for case in [case for case in self.cases if case.trace][:1]:
            lines += [
                f"  In the case '{case.name}':",
                textwrap.indent(case.trace.strip(), "    | "),
            ]
        for rank, output in list(self.output.items())[:2]:
            if tail := "\n".join(output.splitlines()[-_SHOWN_LINES:]):
                lines += [f"  The end of rank {rank}'s output:", textwrap.indent(tail, "    | ")]
        return "\n".join(lines)

    @property
    def has_failed(self) -> bool:
        return self.status in ("failed", "not run")


def verdict(results: list[Result]) -> str:
    if failed := [result.name for result in results if result.has_failed]:
        return f"FAILED: {', '.join(failed)}"
    figures = [figure for result in results for case in result.cases for figure in case.figures]
    verdicts = [figure.met for figure in figures if figure.target]
    speed = f" Speed targets met: {verdicts.count(True)} of {len(verdicts)}." if verdicts else ""
    return f"Passed: every value that was checked is right.{speed}"
