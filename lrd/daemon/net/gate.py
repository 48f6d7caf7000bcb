"""Who gets in over TCP: allowed keys, and only so many connections that have shown none yet."""

import resource
import socket
import time
from contextlib import suppress

import structlog
import zmq
import zmq.utils.z85

from lrd._net.endpoint import monitor, next_event
from lrd._net.keys import Keyring
from lrd.protocol import MAX_RUNS

log = structlog.get_logger()

_HANDSHAKE_SECONDS = 5
# After a restart every run connects at once. With less room they would push each other out for ever.
_MAX_STRANGERS = 2 * MAX_RUNS
_QUIET_SECONDS = 10.0  # between two warnings of a kind, so that a stranger cannot fill the log


class Gate:
    """Decides who may connect to `router`, which must not be bound yet. Only the main thread uses it.

    A pass is a key's name and its public half. A stranger is a connection that has sent no message yet.
    """

    def __init__(self, router: zmq.Socket[bytes], keyring: Keyring, port: int) -> None:
        self._router, self._keyring, self._port = router, keyring, port
        self._key = keyring.server()
        self._requests: zmq.Socket[bytes] = router.context.socket(zmq.REP)
        self._requests.bind("inproc://zeromq.zap.01")
        self._events = monitor(router, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self.sockets = [self._requests, self._events]
        self._strangers: dict[int, None] = {}  # descriptors, oldest first
        self._room = min(_MAX_STRANGERS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self._warned: dict[str, float] = {}
        router.curve_server = True
        router.curve_publickey, router.curve_secretkey = self._key.public.encode(), self._key.secret.encode()
        router.zap_domain = b"lrd"
        router.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
        router.handshake_ivl = 1000 * _HANDSHAKE_SECONDS

    def attend(self, source: zmq.Socket[bytes]) -> None:
        """Deal with one thing from one of `sockets`. Raises `zmq.Again` if there is nothing."""
        self._count_strangers()
        if source is not self._requests:
            raise zmq.Again
        self._admit(source.recv_multipart(zmq.DONTWAIT))

    def pass_of(self, frame: zmq.Frame) -> str:
        """The pass that this frame's connection came in with."""
        if self._strangers:
            self._strangers.pop(frame.get(zmq.SRCFD), None)
        return str(frame.get("User-Id"))

    def honours(self, given: str) -> bool:
        name, _, public = given.partition(" ")
        return self._keyring.public(name) == public

    def keep_key(self) -> None:
        """Write a deleted key pair again, or `lrctl keys new` would make keys for another one."""
        if not self._keyring.server_path.exists():
            self._keyring.server(self._key)

    def close(self) -> None:
        self._router.monitor(None, 0)

    def _admit(self, request: list[bytes]) -> None:
        _, number, _, address, _, mechanism, *credentials = request
        public = zmq.utils.z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
        if name := public and self._keyring.name_of(public):
            verdict = [b"200", b"OK", f"{name} {public}".encode()]
        else:
            verdict = [b"400", b"unknown key", b""]
            self._warn("key_refused", address=address.decode(errors="replace"))
        self._requests.send_multipart([b"1.0", number, *verdict, b""])

    def _count_strangers(self) -> None:
        """ZMQ accepts without limit, and aborts the process once descriptors run out."""
        for _ in range(_MAX_STRANGERS):
            if (event := next_event(self._events)) is None:
                break
            kind, descriptor = event
            self._strangers.pop(descriptor, None)
            if kind == zmq.EVENT_ACCEPTED:
                self._strangers[descriptor] = None
        while len(self._strangers) > self._room:
            del self._strangers[oldest := next(iter(self._strangers))]
            self._hang_up(oldest)
            self._warn("connections_dropped", cause="too many have shown no key")

    def _hang_up(self, descriptor: int) -> None:
        # ZMQ may have closed this descriptor meanwhile, and the number may now be the journal's. Closing
        # even a copy of that would drop SQLite's locks. So borrow it, never close it, and shut it down only
        # if it is a socket on our port. At worst a newer client has to connect again.
        with suppress(OSError):
            borrowed = socket.socket(fileno=descriptor)
            try:
                if borrowed.family != socket.AF_UNIX and borrowed.getsockname()[1] == self._port:
                    borrowed.shutdown(socket.SHUT_RDWR)
            finally:
                borrowed.detach()

    def _warn(self, event: str, **fields: str) -> None:
        if (clock := time.monotonic()) >= self._warned.get(event, -_QUIET_SECONDS) + _QUIET_SECONDS:
            self._warned[event] = clock
            log.warning(event, **fields)
