"""The daemon's sockets: one for this host, and one for other hosts that only admits allowed keys."""

import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import structlog
import zmq
import zmq.utils.z85

from lrd._endpoint import SOCKET_NAME, SocketPath, host_and_port
from lrd._errors import Refused
from lrd._keys import Keyring
from lrd.protocol import MAX_TRAINER_BYTES

log = structlog.get_logger()

_BATCH = 64  # so that a flood on one socket cannot starve the timers


class Peer(NamedTuple):
    remote: bool
    envelope: tuple[bytes, ...]


class Message(NamedTuple):
    peer: Peer
    body: bytes | None  # None if it came in many parts
    key: str | None = None  # the name of a remote peer's key
    revoked: bool = False


class Transport:
    def __init__(self, home: Path, listen: str | None) -> None:
        self.listen = listen
        self._home = home
        self._keyring = Keyring(home)
        self._context = zmq.Context()
        self._paths: list[SocketPath] = []
        self._inode: int | None = None
        self._local = self._router()
        self._remote: zmq.Socket[bytes] | None = None
        self._doorman: zmq.Socket[bytes] | None = None
        self.sockets = [self._local]
        try:
            if listen is not None:
                self._listen(listen)
            self.keep_bound()
        except BaseException:
            self.close()
            raise

    def keep_bound(self) -> None:
        """Bind the socket file, and again if it was deleted. Open connections live on."""
        path = self._home / SOCKET_NAME
        if path.is_socket() and path.stat().st_ino == self._inode:
            return
        self._paths.append(name := SocketPath(path))
        try:
            self._local.bind(f"ipc://{name.name}")
        except zmq.ZMQError as error:
            self._paths.pop().close()
            raise Refused(f"cannot create {path}: {error}", "Set LRD_HOME to a local folder.") from None
        if self._inode is not None:
            log.warning("socket_recreated", path=str(path))
        self._inode = path.stat().st_ino

    def receive(self, source: zmq.Socket[bytes]) -> Iterator[Message]:
        for _ in range(_BATCH):
            try:
                if source is self._doorman:
                    self._admit(source.recv_multipart(zmq.DONTWAIT))
                elif source is self._local:
                    yield _unwrap(False, source.recv_multipart(zmq.DONTWAIT))
                else:
                    yield self._from_remote(source.recv_multipart(zmq.DONTWAIT, copy=False))
            except zmq.Again:
                return

    def send(self, peer: Peer, body: bytes) -> bool | None:
        """True if queued, False if the peer's queue is full, None if it is gone. Never blocks."""
        target = self._remote if peer.remote else self._local
        assert target is not None
        try:
            target.send_multipart([*peer.envelope, body], zmq.DONTWAIT)
        except zmq.Again:
            return False
        except zmq.ZMQError:
            return None
        return True

    def close(self) -> None:
        self._context.destroy(linger=100)
        if self._inode is not None:
            (self._home / SOCKET_NAME).unlink(missing_ok=True)
        for path in self._paths:
            path.close()

    def _router(self) -> zmq.Socket[bytes]:
        router: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        router.router_mandatory = 1
        router.maxmsgsize = MAX_TRAINER_BYTES
        router.sndhwm = 16  # a frozen trainer gets the latest state later, not a backlog
        router.rcvhwm = 16
        router.backlog = 4096
        return router

    def _listen(self, address: str) -> None:
        host, port = host_and_port(address)
        key = self._keyring.server()
        self._doorman = self._context.socket(zmq.REP)
        self._doorman.bind("inproc://zeromq.zap.01")
        self._remote = remote = self._router()
        self.sockets += [self._doorman, remote]
        remote.curve_server = True
        remote.curve_publickey, remote.curve_secretkey = key.public.encode(), key.secret.encode()
        remote.zap_domain = b"lrd"
        remote.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
        remote.tcp_keepalive = 1
        remote.ipv6 = ":" in host
        try:
            if host != "*":  # ZMQ binds addresses, not host names
                host = f"[{host}]" if ":" in host else socket.gethostbyname(host)
            remote.bind(f"tcp://{host}:{port}")
        except (zmq.ZMQError, OSError, UnicodeError) as error:
            remedy = "Name an address of this host, and a free port."
            raise Refused(f"cannot listen on {address}: {error}", remedy) from None

    def _admit(self, request: list[bytes]) -> None:
        assert self._doorman is not None
        _, number, _, address, _, mechanism, *credentials = request
        public = zmq.utils.z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
        name = self._keyring.name_of(public) if public else None
        if name is None:
            log.warning("key_refused", address=address.decode(errors="replace"))
        verdict = (
            [b"400", b"unknown key", b""] if name is None else [b"200", b"OK", f"{name} {public}".encode()]
        )
        self._doorman.send_multipart([b"1.0", number, *verdict, b""])

    def _from_remote(self, frames: list[zmq.Frame]) -> Message:
        name, _, public = str(frames[-1].get("User-Id")).partition(" ")
        message = _unwrap(True, [frame.bytes for frame in frames])
        return message._replace(key=name, revoked=self._keyring.public(name) != public)


def _unwrap(remote: bool, frames: list[bytes]) -> Message:
    """A DEALER sends [body]; a REQ puts an empty frame, and perhaps a request number, in front."""
    start = next((index + 1 for index, frame in enumerate(frames[:-1][:3]) if not frame), 1)
    return Message(Peer(remote, tuple(frames[:start])), frames[-1] if len(frames) == start + 1 else None)
