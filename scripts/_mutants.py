"""Break a copy of the engine in one way at a time, and check that `ndflow stress` notices."""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).resolve().parent.parent / "ndflow"
ROUND_SECONDS = 20
CONTROL_SECONDS = 10


class Mutation(NamedTuple):
    path: str  # within the package
    original: str
    broken: str

    def applies(self) -> bool:
        file = PACKAGE / self.path
        return file.exists() and file.read_text().count(self.original) == 1


MUTATIONS = {
    # Order.
    "no-write-after-read": Mutation(
        "engine/_ledger.py", "if writing and (self.readers or self.parts_read):", "if False:"
    ),
    "overlap-off-by-one": Mutation(
        "engine/_regions.py", "if low >= other_high or", "if low + 1 >= other_high or"
    ),
    "stale-region-summary": Mutation(
        "engine/_regions.py", "in cores])\n        self.summary = None", "in cores])"
    ),
    "inline-ignores-readers": Mutation(
        "engine/_variable.py", "(writing or self.ledger.has_writer())", "self.ledger.has_writer()"
    ),
    "access-holds-nothing": Mutation(
        "engine/_waits.py", "self._operation.asynchronous = True", "pass"
    ),
    # Memory. The first gives a buffer back when its writer ends, and not its last reader.
    "buffer-released-early": Mutation(
        "ops/tasks.py",
        "chunk.buffer = out\n",
        "chunk.buffer = out; out.base and (out.base.__del__(), delattr(out.base, 'size'))\n",
    ),
    "scope-never-freed": Mutation("engine/_blocks.py", "open_scopes.pop(scope, None)", "pass"),
    # Progress.
    "lost-successor": Mutation("engine/_scheduler.py", "self._make_ready(kept)", "pass"),
    "lost-wake-up": Mutation(
        "engine/_workers.py", "if self._heap or self._deferred:", "if self._deferred:"
    ),
    # Cancellation.
    "spared-write-dropped": Mutation(
        "engine/_triage.py", "return is_sponsored or not all(", "return is_sponsored and not all("
    ),
    "spared-input-dropped": Mutation(
        "engine/_triage.py", "for other in needed:", "for other in needed[:0]:"
    ),
    # Failures.
    "failure-never-reported": Mutation("engine/_scope.py", "self.unseen.add(failure)", "pass"),
    "failure-outlives-write": Mutation(
        "engine/_scheduler.py", "if failure or access.variable.stains:", "if failure:"
    ),
    "half-write-restored": Mutation("ops/view.py", "progress is not Progress.TOUCHED", "True"),
}


def stress(mutation: Mutation | None, seed: int, seconds: float) -> str | None:
    """Stress a copy of the package, and return what the run found wrong."""
    with tempfile.TemporaryDirectory(prefix="ndflow-mutant-") as folder:
        copy = Path(folder, "ndflow")
        shutil.copytree(PACKAGE, copy)
        if mutation:
            file = copy / mutation.path
            file.write_text(file.read_text().replace(mutation.original, mutation.broken))
        limits = [f"--seed={seed}", f"--seconds={seconds}", f"--timeout={ROUND_SECONDS}"]
        command = [sys.executable, "-m", "ndflow", "stress", *limits]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode == 0:
        return None
    culprit = re.search(r"--seed (\d+) --repeat", run.stderr)
    if culprit is None:
        raise SystemExit(f"The stress run itself did not work:\n{run.stderr}")
    return f"seed {culprit[1]}: {finding(run.stderr)}"


def finding(report: str) -> str:
    """Return the line of a report that says which check failed, or else its last error."""
    for pattern in r"StressError: (.*)", r"^((?:hang|crash): .*)", r"^[ |]*([\w.]+: .*)":
        if lines := re.findall(pattern, report, re.MULTILINE):
            return str(lines[-1][:90])
    return "an unexpected error"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/mutants", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MUTANT", help=", ".join(MUTATIONS))
    parser.add_argument("--seed", type=int, default=0, help="the first seed of each run")
    parser.add_argument("--seconds", type=float, default=120, help="how long a mutant may last")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MUTATIONS):
        parser.error(f"no such mutant: {', '.join(sorted(unknown))}; see --help")

    # If the engine fails as it is, catching its mutants shows nothing.
    if found := stress(None, options.seed, CONTROL_SECONDS):
        raise SystemExit(f"The unbroken engine fails, at {found}")
    print("The unbroken engine passes.", flush=True)

    names, caught = options.names or list(MUTATIONS), 0
    for name in names:
        mutation, started = MUTATIONS[name], time.monotonic()
        if not mutation.applies():
            verdict = f"NO LONGER APPLIES to {mutation.path}"
        elif found := stress(mutation, options.seed, options.seconds):
            verdict = f"caught in {time.monotonic() - started:2.0f} s, at {found}"
            caught += 1
        else:
            verdict = "SURVIVED"
        print(f"{name:26} {verdict}", flush=True)
    print(f"{caught} of {len(names)} mutants were caught.")
    return 0 if caught == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
