"""Runs ``nvlink-sched`` inside the test's process, which saves a second of imports a call."""

import collections
import contextlib
import io
import json
import logging
import os
from unittest import mock

from nvlink_sched.cli import main


class Result(collections.namedtuple("Result", "code out err")):
    @property
    def rows(self):
        return json.loads(self.out)


def run(*args, **variables):
    """``variables`` are the only OS_* settings that the command sees."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("OS_") and not name.lower().endswith("_proxy")
    }
    out, err, root = io.StringIO(), io.StringIO(), logging.getLogger()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {**kept, **variables}, clear=True))
        stack.enter_context(mock.patch("sys.stdin", io.StringIO()))
        stack.enter_context(mock.patch.object(root, "handlers", []))
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        stack.callback(root.setLevel, root.level)
        try:
            code = main.main([str(arg) for arg in args])
        except SystemExit as error:
            code = error.code
    return Result(code, out.getvalue(), err.getvalue())
