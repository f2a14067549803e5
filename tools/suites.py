"""Run suites of tests/ with stestr, and end with the line `N passed, N failed`.

An argument is a folder of tests/, or FOLDER:REGEX for some of its tests.
"""

import collections
import io
import os
import subprocess
import sys
import tempfile

import subunit
import testtools

# These start a cloud for each class, so a class must stay in one process.
BY_CLASS = {"sandbox", "production"}
OUTCOMES = {"success": "passed", "skip": "skipped"}


def run(suite):
    folder, _, pattern = suite.partition(":")
    stestr = [sys.executable, "-m", "stestr", "--test-path", f"tests/{folder}", "--top-dir", "."]
    stestr += ["--parallel-class"] * (folder in BY_CLASS)
    with tempfile.TemporaryDirectory() as results:
        stestr += ["--repo-url", results]
        command = [*stestr, "run", "--suppress-attachments", *[pattern] * bool(pattern)]
        status = subprocess.call(command, env={**os.environ, "PYTHONWARNINGS": "ignore"})
        stream = subprocess.run([*stestr, "last", "--subunit"], capture_output=True).stdout

    counts = collections.Counter()
    tally = testtools.StreamToDict(
        lambda test: counts.update([OUTCOMES.get(test["status"], "failed")])
    )
    tally.startTestRun()
    subunit.ByteStreamToStreamResult(io.BytesIO(stream), non_subunit_name="output").run(tally)
    tally.stopTestRun()
    # A suite that cannot be imported runs no test at all.
    if status and not counts["failed"]:
        counts["failed"] = 1
    return counts


if __name__ == "__main__":
    total = sum(map(run, sys.argv[1:]), collections.Counter())
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    sys.exit(bool(total["failed"] or not total["passed"]))
