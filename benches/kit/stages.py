"""Runs commands under time limits and a deadline, and keeps what became of each."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PASSED, FAILED, LEFT_OUT, NOT_RUN = "passed", "failed", "left out", "not run"
# Of each end of an output.
KEPT_BYTES = 256 << 10


class Wrong(Exception):
    """A command ended well, but what it printed is wrong."""


@dataclass
class Result:
    name: str
    status: str
    detail: str = ""
    seconds: float = 0
    stdout: str = ""
    stderr: str = ""
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass
class Stage:
    name: str
    command: list[Any]
    seconds: float
    settings: dict[str, str] = field(default_factory=dict)
    # Reads the output into the result's detail and figures, or raises Wrong.
    judge: Callable[[Result], None] = lambda _: None
    gigabytes: float = 1
    # A failure counts as leaving it out if the output matches this, as "" always does.
    excuse: str | None = None


class Runner:
    """Each limit is multiplied by `patience`. `after_each` gets the results so far."""

    def __init__(
        self, logs: Path, seconds: float, patience: float, after_each: Callable[[list[Result]], None]
    ) -> None:
        self.logs, self.patience, self.after_each = logs, patience, after_each
        self.deadline = time.monotonic() + seconds
        self.results: dict[str, Result] = {}
        self.changed = threading.Condition()

    def stop(self) -> None:
        self.deadline = 0

    def record(self, result: Result) -> Result:
        with self.changed:
            self.results[result.name] = result
            print(f"{result.status:<9}{result.seconds:4.0f} s  {result.name}  {result.detail}", flush=True)
            self.after_each(list(self.results.values()))
        return result

    def run(self, stage: Stage) -> Result:
        if time.monotonic() >= self.deadline:
            return self.record(Result(stage.name, NOT_RUN, "no time was left"))
        result = self.execute(stage)
        if result.status == PASSED:
            try:
                stage.judge(result)
            except Wrong as wrong:
                result.status, result.detail = FAILED, str(wrong)
            except (ValueError, LookupError, TypeError) as error:
                result.status, result.detail = FAILED, f"its output cannot be read: {error!r}"
        elif stage.excuse is not None and re.search(stage.excuse, result.stdout + result.stderr):
            result.status = LEFT_OUT
        return self.record(result)

    def side_by_side(self, stages: Iterable[Stage], gigabytes: float) -> None:
        """Runs as many at once as the cores and so much of the GPU's memory allow."""
        held: list[float] = []

        def run(stage: Stage) -> None:
            with self.changed:
                self.changed.wait_for(lambda: not held or sum(held) + stage.gigabytes <= gigabytes)
                held.append(stage.gigabytes)
            try:
                self.run(stage)
            finally:
                with self.changed:
                    held.remove(stage.gigabytes)
                    self.changed.notify_all()

        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 12)) as pool:
            list(pool.map(run, stages))

    def execute(self, stage: Stage) -> Result:
        command, began = [str(word) for word in stage.command], time.monotonic()
        stdout, stderr = (self.logs / f"{stage.name}.{stream}" for stream in ("out", "err"))
        stdout.parent.mkdir(parents=True, exist_ok=True)
        settings = [f"{name}={value}" for name, value in stage.settings.items()]
        (self.logs / f"{stage.name}.command").write_text(shlex.join(settings + command) + "\n")
        with stdout.open("w") as out, stderr.open("w") as err:
            try:
                child = subprocess.Popen(
                    command,
                    env=os.environ | stage.settings,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            except OSError as error:
                return Result(stage.name, FAILED, f"cannot start {command[0]}: {error.strerror}")
            trouble = self.wait(child, began + stage.seconds * self.patience)
        result = Result(stage.name, FAILED if trouble else PASSED, trouble, time.monotonic() - began)
        result.stdout, result.stderr = shorten(stdout), shorten(stderr)
        if trouble and (lines := (result.stderr.strip() or result.stdout.strip()).splitlines()):
            errors = (line for line in lines if line.startswith("error"))
            result.detail += f": {next(errors, lines[-1])[:300]}"
        return result

    def wait(self, child: subprocess.Popen[bytes], limit: float) -> str:
        """What went wrong, or nothing."""
        while child.poll() is None and time.monotonic() < min(limit, self.deadline):
            time.sleep(0.02)
        status = child.returncode
        # A compiler's workers would outlive it. Nothing waits, as one stuck in the driver may not die.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        if status is None:
            return "stopped at its time limit" if limit < self.deadline else "stopped with the whole run"
        if status < 0:
            return f"killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exit status {status}" if status else ""


def shorten(log: Path) -> str:
    """Cuts the middle out of a long log, and returns the rest."""
    with log.open("rb") as file:
        kept = file.read(2 * KEPT_BYTES)
        if file.read(1):
            file.seek(-KEPT_BYTES, os.SEEK_END)
            kept = kept[:KEPT_BYTES] + b"\n[...]\n" + file.read(KEPT_BYTES)
            log.write_bytes(kept)
    return kept.decode(errors="replace")
