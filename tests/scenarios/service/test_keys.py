"""`lrctl keys`, and the key file after users have copied it around."""

import codecs
import json
from datetime import datetime
from pathlib import Path

import pytest

from lrd import Control, Refused
from lrd._net.keys import Keyring, read_key
from support.daemon import lrctl
from support.service import contents, free_address


@pytest.fixture
def key(home, tmp_path):
    Keyring(home).new("node", path := tmp_path / "node.key")
    return path


def test_new_list_and_revoke(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = lrctl("keys", "new", "ci@rack-2")
    path = tmp_path / "ci@rack-2.key"
    assert f"export LRD_KEY={path}" in made.stdout
    assert "does not listen yet" in made.stdout
    assert path.stat().st_mode & 0o777 == 0o600
    secret = read_key(path).secret
    assert secret not in made.stdout + repr(read_key(path))
    assert not [file for file in home.rglob("*") if file.is_file() and secret in file.read_text()]

    [listed] = json.loads(lrctl("keys", "list", "--json").stdout)
    assert listed["name"] == "ci@rack-2"
    assert abs(datetime.fromisoformat(listed["created"]).timestamp() - path.stat().st_mtime) < 120
    assert lrctl("keys", "list").stdout.startswith("ci@rack-2  made ")

    typo = lrctl("keys", "revoke", "ci@rack-3", "--json")
    assert (typo.returncode, "Did you mean 'ci@rack-2'?" in json.loads(typo.stdout)["error"]) == (1, True)
    assert json.loads(lrctl("keys", "revoke", "ci@rack-2", "--json").stdout) == {"name": "ci@rack-2"}
    assert json.loads(lrctl("keys", "list", "--json").stdout) == []


@pytest.mark.parametrize(
    ("name", "file", "cause"),
    [
        ("node", "other.key", "a key named node exists"),
        ("other", "node.key", "node.key exists"),
        ("other", "missing/other.key", "cannot write"),
        ("../server.key", "other.key", "cannot name a key"),
        ("two words", "other.key", "cannot name a key"),
        ("", "other.key", "cannot name a key"),
    ],
)
def test_a_refused_new_key_changes_nothing(key, home, tmp_path, name, file, cause):
    before = contents(home), contents(tmp_path)
    with pytest.raises(Refused, match=cause):
        Keyring(home).new(name, tmp_path / file)
    assert (contents(home), contents(tmp_path)) == before


def test_revoke_removes_nothing_but_an_allowed_key(key, home):
    with pytest.raises(Refused, match="no key is named"):
        Keyring(home).revoke("../server.key")
    assert (home / "keys" / "server.key").exists()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text) | {"comment": "rack 2"}, sort_keys=True).encode(),
    ],
)
def test_a_key_survives_other_editors(key, save):
    original = read_key(key)
    key.write_bytes(save(key.read_text()))
    assert read_key(key) == original


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda key: "", "not a usable key file"),
        (lambda key: json.dumps(key)[:-30], "truncated"),
        (lambda key: "[" * 4000, "not a usable key file"),
        (lambda key: json.dumps(key) + " " * 5000, "larger than"),
        (lambda key: json.dumps({"version": 2}), "version 2"),
        (lambda key: json.dumps(key | {"secret": key["server"]}), "damaged"),
        (lambda key: json.dumps(key | {"server": "#" * 40}), "damaged"),
        (lambda key: json.dumps(key | {"server": "ü" * 40}), "damaged"),
        (lambda key: json.dumps(key | {"server": key["server"][:-1]}), "damaged"),
    ],
)
def test_a_damaged_key_is_refused_by_name(key, edit, cause):
    original = json.loads(key.read_text())
    key.write_text(edit(original))
    with pytest.raises(Refused, match=cause) as refusal:
        Control(endpoint=free_address(), key=key)
    assert str(key) in refusal.value.cause
    assert original["secret"] not in str(refusal.value)


def test_a_key_must_be_a_private_file(key):
    for given, cause in (key.parent, "not a regular file"), (Path("~nobody-here/k"), "No such file"):
        with pytest.raises(Refused, match=cause):
            Control(endpoint=free_address(), key=given)
    with pytest.raises(Refused, match="holds a key, not a path") as refusal:
        Control(endpoint=free_address(), key=key.read_text())
    assert read_key(key).secret not in str(refusal.value)
    key.chmod(0o640)
    with pytest.raises(Refused, match="chmod 600"):
        Control(endpoint=free_address(), key=key)


@pytest.mark.parametrize("address", ["node7:5555", "tcp://node7", "tcp://*:5555", "tcp://node7:70000"])
def test_a_bad_endpoint_is_refused(key, address):
    with pytest.raises(Refused, match="tcp://HOST:PORT"):
        Control(endpoint=address, key=key)
