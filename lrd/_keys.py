"""CURVE keys: the daemon's own, its allow-list, and the one file that a client needs."""

import os
import re
from pathlib import Path

import msgspec
import zmq

from lrd._errors import Refused, suggest
from lrd._files import read_regular
from lrd._text import plain, quoted

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_Z85_KEY = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
_GET_ONE = "On the daemon's host, run `lrctl keys new NAME`, and set LRD_KEY to a copy of that file."


class Key(msgspec.Struct, frozen=True):
    version: int
    name: str
    public: str
    secret: str
    server: str  # the daemon's public key


def read_key(path: Path) -> Key:
    try:
        data, status = read_regular(path, 4096)
        key = msgspec.json.decode(data, type=Key)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise Refused(plain(f"{path} is not a usable key file: {error}"), _GET_ONE) from None
    if key.version != 1 or not all(map(_Z85_KEY.fullmatch, (key.public, key.secret, key.server))):
        raise Refused(plain(f"{path} is damaged, or comes from a newer lrd"), _GET_ONE)
    if status.st_mode & 0o077:
        raise Refused(plain(f"other users can access the key {path}"), plain(f"Run: chmod 600 {path}"))
    return key


def client_key(path: str | os.PathLike[str] | None) -> Key:
    path = path or os.environ.get("LRD_KEY")
    if not path:
        raise Refused("a tcp:// endpoint needs a key, and LRD_KEY is not set", _GET_ONE)
    return read_key(Path(path).expanduser())


class Keyring:
    """`keys/` in a daemon's home. It is read at each use, so a change needs no restart."""

    def __init__(self, home: Path) -> None:
        self.folder = home / "keys"
        self._allowed = self.folder / "allowed"

    def server(self) -> Key:
        """The daemon's key pair, made at first use."""
        path = self.folder / "server.key"
        if not path.exists():
            for folder in self.folder.parent, self.folder, self._allowed:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            public, secret = _key_pair()
            _write_new(path, msgspec.json.encode(Key(1, "server", public, secret, public)))
        return read_key(path)

    def new(self, name: str, path: Path) -> Key:
        """Allow a new client, and write its key file. The daemon keeps only the public half."""
        if not _NAME.fullmatch(name):
            raise Refused(f"{quoted(name)} cannot name a key", "Use up to 64 letters, digits and . _ @ -")
        if name in self.names():
            raise Refused(f"a key named {name} exists", f"Pick another name, or `lrctl keys revoke {name}`.")
        key = Key(1, name, *_key_pair(), server=self.server().public)
        if not _write_new(path, msgspec.json.format(msgspec.json.encode(key)) + b"\n"):
            raise Refused(plain(f"{path} exists"), "Move it away, or name another file with --output.")
        self._allowed.mkdir(mode=0o700, exist_ok=True)
        _write_new(self._allowed / name, key.public.encode())
        return key

    def revoke(self, name: str) -> None:
        if name not in (names := self.names()):
            raise Refused(f"no key is named {quoted(name)}", suggest(name, names) if names else "")
        (self._allowed / name).unlink()

    def names(self) -> list[str]:
        return sorted(path.name for path in self._allowed.glob("*") if _NAME.fullmatch(path.name))

    def public(self, name: str) -> str | None:
        try:
            return read_regular(self._allowed / name, 4096)[0].decode().strip()
        except (OSError, ValueError):
            return None

    def name_of(self, public: str) -> str | None:
        return next((name for name in self.names() if self.public(name) == public), None)


def _key_pair() -> tuple[str, str]:
    public, secret = zmq.curve_keypair()
    return public.decode(), secret.decode()


def _write_new(path: Path, data: bytes) -> bool:
    """Write a whole private file, unless one is there."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True
