"""Run tests with stestr, and end with the line `N passed, N failed, N skipped`.

Only progress, skips and failures are printed. What the services logged goes to a file, which is
kept after a failure.
"""

import argparse
import collections
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import subunit
import testtools

# These start a cloud for each class, so a class must stay in one process.
BY_CLASS = {"sandbox", "production"}
OUTCOMES = {"success": "passed", "skip": "skipped"}
PROGRESS_EVERY_S = 30
LISTS = pathlib.Path("tests/lists")


class Suite(NamedTuple):
    folder: str
    patterns: list
    """Regular expressions for test ids. Each must match a test."""


def read_list(name):
    lines = (LISTS / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def pattern_of(dotted_name):
    return rf"^tests\.{re.escape(dotted_name)}\b"


def suites_of(argument):
    if not argument.startswith("@"):
        folder, _, pattern = argument.partition(":")
        return [Suite(folder, [pattern or pattern_of(folder)])]
    by_folder = collections.defaultdict(list)
    for name in read_list(argument[1:]):
        by_folder[name.partition(".")[0]].append(pattern_of(name))
    return [Suite(*item) for item in by_folder.items()]


class Report:
    """Counts tests as they end, and prints each skip, and each failure with its traceback."""

    def __init__(self, folder, log, allowed_skips):
        self.counts = collections.Counter()
        self.test_ids = []
        self._folder, self._log, self._allowed_skips = folder, log, allowed_skips
        self._began = self._shown = time.monotonic()

    def add(self, test):
        if test["status"] == "exists" or test["id"] is None:
            return
        # A class that skips or fails as a whole is reported as "setUpClass (its id)".
        self.test_ids.append(re.sub(r"^\w+ \((.*)\)$", r"\1", test["id"]))
        outcome = OUTCOMES.get(test["status"], "failed")
        details = {
            name: b"".join(detail.iter_bytes()).decode(errors="replace")
            for name, detail in sorted(test["details"].items())
        }
        self._erase()
        if outcome == "skipped":
            reason = details.get("reason", "")
            if any(re.fullmatch(allowed, reason) for allowed in self._allowed_skips):
                print(f"SKIPPED {test['id']}: {reason}")
            else:
                print(f"FAILED {test['id']} skipped, which is not expected: {reason}")
                outcome = "failed"
        elif outcome == "failed":
            print(f"FAILED {test['id']}")
            for name, text in details.items():
                is_cause = name.startswith("traceback") or name.endswith(".log")
                print(f"--- {name}\n{text}", file=sys.stdout if is_cause else self._log, flush=True)
        self.counts[outcome] += 1
        if sys.stdout.isatty():
            self.show(end="")
        elif time.monotonic() - self._shown > PROGRESS_EVERY_S:
            self.show()

    def show(self, end="\n"):
        self._erase()
        self._shown = time.monotonic()
        done, failed = sum(self.counts.values()), self.counts["failed"]
        line = f"{self._folder}: {done} run, {failed} failed ({self._shown - self._began:.0f} s)"
        print(line, end=end, flush=True)

    @staticmethod
    def _erase():
        if sys.stdout.isatty():
            print("\r\033[K", end="")


def run(suite, left_out, allowed_skips):
    command = [sys.executable, "-m", "stestr", "--test-path", f"tests/{suite.folder}"]
    command += ["--top-dir", "."] + ["--parallel-class"] * (suite.folder in BY_CLASS)
    descriptor, log_path = tempfile.mkstemp(prefix="nvlink-tests-", suffix=".log")
    with tempfile.TemporaryDirectory() as results, os.fdopen(descriptor, "w") as log:
        command += ["--repo-url", results, "run", "--subunit", "|".join(suite.patterns)]
        if left_out:
            command += ["--exclude-regex", "|".join(map(pattern_of, left_out))]
        # stestr starts its workers with $PYTHON, which may name the environment's base instead.
        environment = {**os.environ, "PYTHON": sys.executable, "PYTHONWARNINGS": "ignore"}
        stestr = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log)
        report = Report(suite.folder, log, allowed_skips)
        tests = testtools.StreamToDict(report.add)
        tests.startTestRun()
        subunit.ByteStreamToStreamResult(stestr.stdout, non_subunit_name="output").run(tests)
        tests.stopTestRun()

    # A suite that cannot be imported, or a name that is out of date, runs no test at all.
    unmatched = [p for p in suite.patterns if not any(re.search(p, i) for i in report.test_ids)]
    if not report.counts["failed"] and (stestr.wait() or unmatched):
        report.counts["failed"] = 1
        with open(log_path, errors="replace") as log:
            print(f"FAILED to run {' '.join(unmatched) or suite.folder}:\n{log.read()[-4000:]}")
    report.show()
    if report.counts["failed"]:
        print(f"The logs of {suite.folder} are in {log_path}")
    else:
        os.unlink(log_path)
    return report.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", metavar="FOLDER[:REGEX] or @LIST")
    parser.add_argument("--without", metavar="LIST", help=f"leave out a list of {LISTS}")
    options = parser.parse_args()
    left_out = read_list(options.without) if options.without else []
    # `.ci/run` sets this. It installs all that the tests need, so a skip there hides a fault.
    allowed_skips = read_list("skips") if os.environ.get("NVLINK_STRICT_SKIPS") else ["(?s).*"]

    total = collections.Counter()
    for argument in options.suites:
        for suite in suites_of(argument):
            total += run(suite, left_out, allowed_skips)
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return bool(total["failed"] or not total["passed"])


if __name__ == "__main__":
    sys.exit(main())
