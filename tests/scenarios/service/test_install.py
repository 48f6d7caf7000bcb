"""`lrctl service install`, in a scratch home with a mock systemctl."""

import re
import shutil

import pytest

from support.daemon import BIN
from support.service import needs, run

MOCK = """#!/bin/sh
echo "$*" >> "$HOME/calls"
case " $FAILING " in *" $2 "*) echo "mock: $2 failed" >&2; exit 1;; esac
"""


class Account:
    def __init__(self, root):
        self.root = root
        self.unit = root / ".config" / "systemd" / "user" / "lrd.service"
        (root / "mock").mkdir()
        (root / "mock" / "systemctl").write_text(MOCK)
        (root / "mock" / "systemctl").chmod(0o755)

    def install(self, *words, lrctl=BIN / "lrctl", **environment):
        """The result, and what systemctl was asked to do."""
        calls = self.root / "calls"
        calls.write_text("")
        own = {"HOME": str(self.root), "XDG_CONFIG_HOME": "", "PATH": str(self.root / "mock")}
        result = run(lrctl, "service", "install", *words, **own | environment)
        return result, [line.removeprefix("--user ") for line in calls.read_text().splitlines()]


@pytest.fixture
def account(tmp_path):
    return Account(tmp_path)


def test_it_writes_enables_and_starts_what_a_dry_run_prints(account):
    dry, calls = account.install("--dry-run", LRD_HOME="")
    assert (calls, (account.root / ".config").exists()) == ([], False)
    assert f"\nExecStart={(BIN / 'lrctl').resolve().with_name('lrd')}\n" in dry.stdout
    assert "LRD_HOME" not in dry.stdout

    result, calls = account.install(LRD_HOME="")
    assert (result.returncode, account.unit.read_text()) == (0, dry.stdout)
    assert calls == ["daemon-reload", "enable lrd.service", "restart lrd.service"]
    assert (account.root / "calls").read_text().count("--user ") == 3
    assert "loginctl enable-linger" in result.stdout

    result, calls = account.install(LRD_HOME="")
    assert calls[-1] == "start lrd.service"  # a daemon that runs is left alone
    assert list(account.unit.parent.iterdir()) == [account.unit]


def test_an_edited_unit_is_never_lost(account):
    account.unit.parent.mkdir(parents=True)
    for number, edited in enumerate([b"# mine\n", b"# caf\xe9\n"], 1):
        account.unit.write_bytes(edited)
        assert f"kept as {account.unit}.before-{number}" in account.install()[0].stdout
    assert [path.read_bytes() for path in sorted(account.unit.parent.glob("*.before-*"))] == [
        b"# mine\n",
        b"# caf\xe9\n",
    ]
    account.unit.unlink()
    (dotfile := account.root / "dotfile").write_text("# linked\n")
    account.unit.symlink_to(dotfile)
    account.install()
    assert (dotfile.read_text(), account.unit.is_symlink()) == ("# linked\n", False)


@pytest.mark.parametrize("absence", [{"FAILING": "daemon-reload"}, {"PATH": ""}])
def test_without_systemd_it_says_what_to_do(account, absence):
    config = account.root / "other config"
    result, calls = account.install(
        "--listen", "tcp://127.0.0.1:7001", XDG_CONFIG_HOME=str(config), **absence
    )
    assert (result.returncode, calls[1:]) == (0, [])
    assert "The daemon was not started" in result.stdout
    assert "nohup lrd --listen tcp://127.0.0.1:7001" in result.stdout
    assert (config / "systemd" / "user" / "lrd.service").exists()


@pytest.mark.parametrize("verb", ["enable", "restart"])
def test_a_failure_of_systemctl_is_not_reported_as_success(account, verb):
    result, _ = account.install(FAILING=verb)
    assert (result.returncode, f"mock: {verb} failed" in result.stderr) == (1, True)
    assert "runs" not in result.stdout


def test_a_daemon_started_by_hand_is_left_alone(account, daemon):
    result, calls = account.install(FAILING="is-active")
    assert calls == ["daemon-reload", "enable lrd.service", "is-active lrd.service"]
    assert "did not start it" in result.stdout


@pytest.mark.parametrize(
    "words", [["--listen", "7001"], ["--signals", "a\nExecStartPre=/bin/false"], ["--signals", "\udcff"]]
)
def test_bad_flags_write_nothing(account, words):
    result, calls = account.install(*words)
    assert (result.returncode, calls, account.unit.exists()) == (1, [], False)


@needs("systemd-analyze")
@pytest.mark.parametrize("name", ["my env 100%h $USER ${X} ü;", 'o\'brien "x" \\n $A'])
def test_systemd_reads_awkward_paths_as_they_were_given(account, name):
    folder = account.root / name
    folder.mkdir()
    for program in "lrd", "lrctl":
        shutil.copy(BIN / program, folder)
    words = ["--listen", "tcp://[::1]:7001", "--signals", f"{folder}/signals"]
    account.install(*words, lrctl=folder / "lrctl", LRD_HOME=f"{folder}/home")

    verify = ["systemd-analyze", "verify", account.unit]
    result = run(*verify)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    parsed = run(*verify, SYSTEMD_LOG_LEVEL="debug").stdout
    assert f"Environment: LRD_HOME={folder}/home\n" in parsed
    # systemd prints the words for a shell, before it turns each $$ in an argument into $.
    line = re.search(r"Command Line: (.*)", parsed)[1]
    program, *arguments = run("sh", "-c", f"printf '%s\\n' {line}").stdout.splitlines()
    assert not [word for word in arguments if "$" in word.replace("$$", "")]
    command = [program, *(word.replace("$$", "$") for word in arguments)]
    assert command[-5:] == [f"{folder}/lrd", *words]
    assert run(*command, "--version").stdout.startswith("lrd, version")


def test_urls_go_into_a_private_file_and_the_other_alert_flags_into_the_unit(account):
    urls = account.root / ".config" / "lrd" / "service-urls"
    flags = ["--on-event", "systemctl", "--events", "lost", "--cool-off", "1h", "--metrics", "127.0.0.1:9733"]
    refused, calls = account.install("--notify", "nonesuch://SECRET")
    assert (refused.returncode, calls, urls.exists()) == (1, [], False)
    for url in "json://127.0.0.1:1/SECRET", "json://127.0.0.1:1/NEW-SECRET":
        result, calls = account.install(*flags, LRD_NOTIFY=url)
        assert calls[-1] == "restart lrd.service"  # the second time, for the URL alone
        assert (urls.read_text(), urls.stat().st_mode & 0o777) == (f"{url}\n", 0o600)
        assert "SECRET" not in account.unit.read_text() + result.stdout + refused.stderr
    flags[1] = str(account.root / "mock" / "systemctl")
    assert f"lrd --notify-file {urls} {' '.join(flags)}\n" in account.unit.read_text()
