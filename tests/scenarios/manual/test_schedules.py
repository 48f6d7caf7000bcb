import inspect
import re

import pytest

from lrd.chain._data import KINDS
from scenarios.manual.pages import blocks, text

LINKS_PAGE = text("schedules")


def defaults(function):
    return [(name, field.default) for name, field in inspect.signature(function).parameters.items()]


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"file", "socket"}))
def test_the_page_gives_each_links_fields_and_defaults(kind):
    (written,) = re.findall(rf"^\| `{kind}` \| `(.*?)` \|", LINKS_PAGE, re.MULTILINE)
    exec(f"def {written}: ...", scope := {})
    link = KINDS[kind]
    assert defaults(scope[link.__name__]) == defaults(link)


def test_the_example_files_preview_as_shown(write, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    own, *others = blocks(LINKS_PAGE, "toml|yaml")
    shown = blocks(LINKS_PAGE, "console")[0].partition("\n")[2]
    output = command("preview", write(own, "schedule.toml").name).stdout
    assert output.split("\n\n")[::2] == shown.split("\n\n")  # the page leaves the chart out
    for config in others + blocks(text("importers"), "yaml"):
        command("preview", write(config), "--lr", 0.1, "--steps-per-epoch", 100)
