"""An oslo.messaging driver without a broker, so that Nova's processes need no RabbitMQ.

Each RPC server listens on a socket named after it in run/rpc/<topic>/. A message is one
connection, and a reply comes back on it. Nothing polls, so an idle sandbox costs nothing.
"""

from __future__ import annotations

import contextlib
import hashlib
import socket
import threading
import time
from pathlib import Path
from typing import Any, Callable

import oslo_messaging
from oslo_messaging._drivers import base, common, impl_fake
from oslo_serialization import jsonutils

_RETRY_S = 0.5
_CAST_LIFETIME_S = 3600


def install() -> None:
    """Serve ``fake:/`` URLs. Nova's own fake driver works only within one process."""
    impl_fake.FakeDriver = Driver


def _sockets(target: Any) -> list[Path]:
    folder = Path("run/rpc", target.topic)
    if target.server and not target.fanout:
        # A host's name can be longer than a socket's path may be.
        return [folder / hashlib.sha256(target.server.encode()).hexdigest()[:24]]
    return list(folder.glob("*"))


def _write(peer: socket.socket, value: object) -> None:
    peer.sendall(jsonutils.dump_as_bytes(value))
    peer.shutdown(socket.SHUT_WR)


def _read(peer: socket.socket) -> Any:
    with peer.makefile("rb") as stream:
        return jsonutils.loads(stream.read())


def _deliver(path: Path, request: object) -> socket.socket | None:
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.connect(str(path))
        _write(peer, request)
    except OSError:
        peer.close()
        return None
    return peer


def _deliver_when_up(target: Any, request: object, timeout: float) -> socket.socket | None:
    deadline = time.monotonic() + timeout
    while True:
        for path in _sockets(target):
            if peer := _deliver(path, request):
                return peer
        if time.monotonic() >= deadline:
            return None
        time.sleep(_RETRY_S)


def _cast(target: Any, request: object, timeout: float) -> bool:
    peer = _deliver_when_up(target, request, timeout)
    if peer:
        peer.close()
    return peer is not None


class _Message(base.RpcIncomingMessage):
    def __init__(self, peer: socket.socket) -> None:
        request = _read(peer)
        super().__init__(request["context"], request["message"])
        self._peer = peer
        if not request["wants_reply"]:
            peer.close()

    def reply(self, reply: Any = None, failure: Any = None) -> None:
        failure = failure and common.serialize_remote_exception(failure)
        with contextlib.suppress(OSError), self._peer:
            _write(self._peer, {"result": reply, "failure": failure})

    def heartbeat(self) -> None:
        """A caller notices a dead server by its closed connection."""

    def requeue(self) -> None:
        """RPC servers never requeue."""


class _Listener(base.Listener):
    def __init__(self, target: Any) -> None:
        super().__init__(batch_size=1, batch_timeout=None)
        (path,) = _sockets(target)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(str(path))
        self._socket.listen(1024)

    def start(self, on_incoming_callback: Callable[[list[_Message]], None]) -> None:
        threading.Thread(target=self._accept, args=[on_incoming_callback], daemon=True).start()

    def _accept(self, dispatch: Callable[[list[_Message]], None]) -> None:
        with contextlib.suppress(OSError):
            while True:
                peer, _ = self._socket.accept()
                try:
                    dispatch([_Message(peer)])
                except (OSError, ValueError):  # The sender died halfway.
                    peer.close()

    def stop(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)

    def cleanup(self) -> None:
        self._socket.close()


class Driver(base.BaseDriver):
    def _on_this_broker(self, target: Any) -> Any:
        """Each virtual host, as in ``fake:/cell2``, has topics of its own."""
        return target(topic=f"{self._url.virtual_host or ''}{target.topic}")

    def send(
        self,
        target: Any,
        ctxt: Any,
        message: Any,
        wait_for_reply: bool | None = None,
        timeout: float | None = None,
        **_: object,
    ) -> Any:
        target = self._on_this_broker(target)
        request = {"context": ctxt, "message": message, "wants_reply": bool(wait_for_reply)}
        if wait_for_reply:
            return self._call(target, request, timeout or _CAST_LIFETIME_S)
        if target.fanout:
            for peer in filter(None, (_deliver(path, request) for path in _sockets(target))):
                peer.close()
        elif not _cast(target, request, 0):
            # A broker would keep the message until its server returns.
            arguments = (target, request, _CAST_LIFETIME_S)
            threading.Thread(target=_cast, args=arguments, daemon=True).start()
        return None

    def _call(self, target: Any, request: object, timeout: float) -> Any:
        unanswered = oslo_messaging.MessagingTimeout(f"No reply on topic {target.topic}")
        peer = _deliver_when_up(target, request, timeout)
        if peer is None:
            raise unanswered
        with peer:
            peer.settimeout(timeout)
            try:
                reply = _read(peer)
            except (OSError, ValueError) as error:
                raise unanswered from error
        if reply["failure"]:
            raise common.deserialize_remote_exception(reply["failure"], self._allowed_remote_exmods)
        return reply["result"]

    def listen(self, target: Any, batch_size: int, batch_timeout: float | None) -> _Listener:
        return _Listener(self._on_this_broker(target))

    def send_notification(self, *_: object, **__: object) -> None:
        """Nothing in a sandbox listens for notifications."""

    def listen_for_notifications(self, *_: object, **__: object) -> None:
        raise NotImplementedError("The sandbox carries no notifications.")

    def cleanup(self) -> None:
        """No connection outlives its message."""
