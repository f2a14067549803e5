"""A copy of the queue that is killed at each step: ``python -m ... NAME CONF STEPS``.

A step is a transaction or a call that changes the cloud, told from the others by the code that
takes it. The copy is killed just after each, and just before each call, the first time that it gets
there. Then a new copy starts. The file STEPS lists those that are done, so emptying it begins anew.

With the name ``api``, this serves the WSGI module instead, and decides nothing.
"""

import contextlib
import os
import pathlib
import re
import signal
import sys
import traceback

from cheroot import wsgi
from oslo_config import cfg

from nvlink_sched.cloud import writes
from nvlink_sched.queue import main
from nvlink_sched.queue.engine import loop  # noqa: F401 - imported once, and not by each copy
from nvlink_sched.queue.store.database import Database
from nvlink_sched.sandbox.layout import SandboxFiles


def _die_once(steps, moment):
    frames = (each for each in traceback.extract_stack() if "/queue/engine/" in each.filename)
    step = f"{moment} in {'>'.join(f'{each.name}:{each.lineno}' for each in frames)}\n"
    if step not in steps.read_text():
        with steps.open("a") as done:
            done.write(step)
        os.kill(os.getpid(), signal.SIGKILL)


def _make_mortal(steps):
    send, writing = writes.send, Database.writing

    def sending(cloud, service, method, path, body=None):
        call = f"{method} {re.sub('[0-9a-f-]{32,36}|_[0-9A-F]{24}.*', '', path)} {[*(body or ())]}"
        _die_once(steps, f"before {call}")
        answer = send(cloud, service, method, path, body)
        _die_once(steps, f"after {call}")
        return answer

    @contextlib.contextmanager
    def committing(database, decider=None):
        with writing(database, decider) as connection:
            yield connection
        _die_once(steps, "after a commit")

    writes.send, Database.writing = sending, committing


def _serve_api(conf, ready):
    cfg.find_config_files = lambda *_, **__: [conf]
    cfg._get_config_dirs = lambda *_, **__: []
    from nvlink_sched.queue.wsgi import application

    server = wsgi.Server(("127.0.0.1", SandboxFiles().load().ports["nvlink-queue"]), application)
    server.prepare()
    ready.touch()
    server.serve()


def run(name, conf, steps):
    ready = SandboxFiles().ready(name)
    if name == "api":
        _serve_api(conf, ready)
    _make_mortal(pathlib.Path(steps))
    while os.fork():
        if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
            sys.exit("A copy ended by itself.")
    main.serve(main.parse(["--config-file", conf, "--noserve-api"]), ready.touch)


if __name__ == "__main__":
    run(*sys.argv[1:])
