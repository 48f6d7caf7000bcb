"""The snippets of the core's pages run as they stand, and every link leads somewhere."""

import re
import shlex

import pytest

from lrd import protocol
from lrd.daemon.core.signal_text import parse
from support.daemon import lrctl
from support.paths import ROOT
from support.trainer import Trainer

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", ["hook", "actions", "checkpoints", "several-optimizers"])
def test_a_trainers_snippet_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in blocks(f"docs/{page}.md", "python"):
        exec(code, {})


@pytest.mark.parametrize("index", [0, 1])
def test_a_health_snippet_runs(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "tensorboard" in (code := blocks("docs/health.md", "python")[index]):
        pytest.importorskip("tensorboard")
    exec(code, scope := {})
    assert scope["hook"].lr == 0.01


@pytest.mark.parametrize("page", ["lrctl", "protocol"])
def test_an_operators_snippet_applies(daemon, capsys, page):
    run = Trainer(run="resnet")
    run.update()
    (code,) = blocks(f"docs/{page}.md", "python")
    run.during(lambda: exec(code, {}))
    assert capsys.readouterr().out.startswith("applied")


def test_the_readmes_line_and_commands_work(daemon):
    run = Trainer(attached=False)
    exec(blocks("README.md", "python")[0], {"optimizer": run.optimizer})
    run.update()
    commands = re.findall(r"^\|.*?`lrctl (.*?)`", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(commands) > 4
    for command in commands:
        assert run.during(lambda: lrctl(*shlex.split(command))).returncode == 0, command  # noqa: B023


def test_the_signal_file_example_parses():
    assert len(parse(blocks("docs/signal-files.md", "text")[0])) == 3


def test_the_protocol_page_names_every_key_of_the_answers():
    page = (ROOT / "docs" / "protocol.md").read_text()
    for (
        kind
    ) in "Reply Status GroupStatus LinkStatus OverrideStatus ActionStatus RunSummary Event Pong".split():  # noqa: SIM905
        assert [key for key in getattr(protocol, kind).__struct_fields__ if f"`{key}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
