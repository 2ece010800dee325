"""Runs checks one after another, whatever becomes of each, and keeps what they find."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


class CheckError(Exception):
    """A check has failed; the others can still run."""


class Report:
    def __init__(self, file: Path, only: list[str]) -> None:
        self.file, self.only = file, only
        self.checks: dict[str, Figures] = {}
        self.notes: list[str] = []

    def wants(self, name: str) -> bool:
        return not self.only or any(words in name for words in self.only)

    def check(self, name: str, work: Callable[[Figures], None]) -> None:
        """The file is written before and after, so a killed script leaves all that it had found."""
        if not self.wants(name):
            return
        print(f"\n{name}")
        figures = self.checks[name] = {"passed": False, "error": "it did not end"}
        self.write()
        began = time.monotonic()
        try:
            work(figures)
            figures.update(passed=True, error=None)
        # Torch's own errors too, so that none of them costs the other checks.
        except Exception as error:  # noqa: BLE001
            figures["error"] = str(error) if isinstance(error, CheckError) else repr(error)
            print(f"  FAILED: {figures['error']}")
        figures["seconds"] = time.monotonic() - began
        self.write()

    def failed(self) -> list[str]:
        return [name for name, figures in self.checks.items() if not figures["passed"]]

    def write(self) -> None:
        found = {"failed": self.failed(), "notes": self.notes, "checks": self.checks}
        self.file.write_text(json.dumps(found, indent=1) + "\n")
