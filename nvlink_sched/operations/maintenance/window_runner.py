"""Take each host through the stages of its maintenance window.

The queue runs this, or ``maintenance run`` in a cloud without one. A step needs only what the cloud
shows, so a runner can be replaced at any point. Each change of stage is made only if the window is
still as it was read, so the operator's word always holds.
"""

from __future__ import annotations

import threading
import time
from typing import Callable, ContextManager

from openstack.connection import Connection

from nvlink_sched import exceptions
from nvlink_sched.cloud import connection
from nvlink_sched.cloud import windows as cloud_windows
from nvlink_sched.files.lists import listed
from nvlink_sched.fleet import maintenance
from nvlink_sched.fleet.moves import MovePermissions
from nvlink_sched.fleet.snapshot import Host, Snapshot
from nvlink_sched.model import windows as model
from nvlink_sched.model.windows import Stage, Window
from nvlink_sched.operations.maintenance import drain_plan, mover, resume, window_check, windows

EMPTYING_S = 2 * 3600
"""How long a host of a rolling window may take to come empty."""
_MOVE_STEP_S = 3600


class WindowRunner:
    def __init__(
        self,
        cloud: Connection,
        read: Callable[[], Snapshot],
        tell: Callable[[str], None],
        surviving: Callable[[str], ContextManager[None]],
    ) -> None:
        """:param surviving: ends a block at an error, and reports the consequence given to it."""
        self._cloud, self._read, self._tell, self._surviving = cloud, read, tell, surviving
        self._workers: dict[str, threading.Thread] = {}
        """By host id. Moves and verifications take long, and run beside the steps."""
        self._moving = threading.Lock()
        """Two hosts' plans would count on the same room."""
        self._changed_at = 0.0
        self._announced: set[tuple[str, str, str]] = set()

    @property
    def is_working(self) -> bool:
        return any(each.is_alive() for each in self._workers.values())

    def step(self, snapshot: Snapshot) -> None:
        """:param snapshot: with the queue's part, if the cloud has a queue."""
        # An older read could show a rolling window with a place that has been taken since.
        if (snapshot.time or 0) < self._changed_at:
            return
        now = time.time()
        for members in maintenance.members_by_window(snapshot).values():
            turns = model.turns(members, now)
            for host_id, window, *_ in members:
                host, worker = snapshot.host_by_id[host_id], self._workers.get(host_id)
                is_due = window.has_begun or turns.get(host_id, now + 1) <= now
                is_next = window == host.inventory.windows[0]
                if is_due and is_next and not (worker and worker.is_alive()):
                    with self._surviving(f"The window of {host.name} waits for the next step"):
                        self._step_host(snapshot, host, window, now)
        for host in filter(maintenance.is_left_closed, snapshot.hosts):
            with self._surviving(f"{host.name} is not back in service yet"):
                cloud_windows.close_or_open(self._cloud, host)
        self._announce(snapshot)

    def _announce(self, snapshot: Snapshot) -> None:
        """A server that has refused its announcement is tried again only once it has changed."""
        due = {(s.id, s.updated_at, text) for s, text in maintenance.due_announcements(snapshot)}
        self._announced &= due
        for server_id, updated_at, text in due - self._announced:
            with self._surviving(f"Server {server_id} does not know of its maintenance yet"):
                cloud_windows.announce(self._cloud, server_id, text)
                self._announced.add((server_id, updated_at, text))

    def _step_host(self, snapshot: Snapshot, host: Host, window: Window, now: float) -> None:
        is_over = now >= window.end and (window.stage is Stage.READY or not window.at_a_time)
        if window.stage is Stage.PLANNED and is_over:
            self._tell(f"The window {window.name} was over before {host.name} could begin.")
            windows.remove(self._cloud, host, window)
        elif window.stage is Stage.PLANNED:
            self._enter(host, window, Stage.EMPTYING)
        elif window.stage is Stage.VERIFYING:
            self._in_background(host, window, self._verify)
        elif is_over and window.stage is not Stage.FAILED:
            self._end(host, window)
        elif host.enabled:
            cloud_windows.close_or_open(self._cloud, host)
        elif window.stage is Stage.EMPTYING:
            self._empty(snapshot, host, window, now)

    def _enter(self, host: Host, window: Window, stage: Stage, failure: str = "") -> None:
        new = window._replace(stage=stage, failure=failure)
        if window.at_a_time and not failure:
            now = int(time.time())
            new = new._replace(start=now, end=now + window.length_s)
        self._tell(f"{host.name} is {stage.value} in the window {window.name}. {failure}".strip())
        try:
            cloud_windows.replace(self._cloud, host, window, new)
        finally:
            self._changed_at = time.time()
        cloud_windows.close_or_open(self._cloud, host)

    def _end(self, host: Host, window: Window) -> None:
        if host.up:
            self._tell(f"The window {window.name} is over for {host.name}.")
            windows.finish(self._cloud, host, window)
        else:
            self._enter(host, window, Stage.FAILED, "The host was down when its time was up.")

    def _empty(self, snapshot: Snapshot, host: Host, window: Window, now: float) -> None:
        """The queue stops its own jobs. This waits for that, and then moves the other servers."""
        holding = filter(None, (snapshot.server_of(gpu.consumer) for gpu in host.gpus))
        building = [each for each in holding if each.status == "BUILD"]
        present = snapshot.servers_on(host)
        awaited = building + [
            each
            for each in present
            if maintenance.is_stopped_by_the_queue(snapshot, each)
            or (window.moves_servers and each.task_state)
        ]
        if awaited and window.at_a_time and now > window.start + EMPTYING_S:
            names = listed([each.name for each in awaited])
            self._enter(host, window, Stage.FAILED, f"These servers have not left it: {names}.")
        elif not awaited and present and window.moves_servers:
            self._in_background(host, window, self._move_a_server)
        elif not awaited:
            self._enter(host, window, Stage.READY)

    def _in_background(
        self, host: Host, window: Window, work: Callable[[Host, Window], None]
    ) -> None:
        def run() -> None:
            with self._surviving(f"The window of {host.name} waits for the next step"):
                try:
                    work(host, window)
                except Exception as error:
                    cause = connection.describe(error) or str(error)
                    self._enter(host, window, Stage.FAILED, cause or type(error).__name__)
            self._changed_at = time.time()

        self._workers[host.id] = threading.Thread(target=run, daemon=True)
        self._workers[host.id].start()

    def _move_a_server(self, host: Host, window: Window) -> None:
        """Make one move, so that none follows the window's end or deletion. Later steps go on."""
        with self._moving:
            snapshot = self._read()
            if window not in snapshot.host_by_id[host.id].inventory.windows:
                return
            user = self._cloud.current_user_id
            fleet, begun = resume.take_up(snapshot, user, lambda move: move.source.id == host.id)
            plan = drain_plan.plan(fleet, host, permissions=MovePermissions(locked=True))
            for move in [*begun, *plan.moves][:1]:
                self._tell(f"Moving server {move.server.id} off {host.name}.")
                mover.Mover(self._cloud, fleet, _MOVE_STEP_S, self._tell).carry_out(move)
                return
        for server, reason in plan.staying:
            raise exceptions.Error(f"{server.name} {reason}.")

    def _verify(self, host: Host, window: Window) -> None:
        window_check.run(self._cloud, self._read, host, window.image, self._tell)
        self._tell(f"{host.name} has passed, and returns from the window {window.name}.")
        windows.remove(self._cloud, host, window)
