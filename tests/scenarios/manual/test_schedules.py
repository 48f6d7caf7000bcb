import re

import pytest

from lrd.chain._data import KINDS
from support.paths import ROOT

DOCS = ROOT / "docs"
LINKS_PAGE = (DOCS / "schedules.md").read_text(encoding="utf-8")
FILES_PAGE = (DOCS / "schedule-files.md").read_text(encoding="utf-8")


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"file", "socket"}))
def test_the_page_lists_each_links_fields_in_order(kind):
    section = LINKS_PAGE.split(f"\n### {kind}\n")[1].split("| field |")[1].split("\n\n")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]*)\|", section, re.MULTILINE))
    assert tuple(re.findall(r"`(\w+)`", first_cells)) == KINDS[kind].__struct_fields__


def test_the_example_files_preview_as_shown(write, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    (_, own), *others = blocks(FILES_PAGE, "toml|yaml")
    shown = blocks(FILES_PAGE, "console")[0][1].partition("\n")[2]
    output = command("preview", write(own, "schedule.toml").name).stdout
    assert output.split("\n\n")[::2] == shown.split("\n\n")[::2]  # the chart's dots are plotext's affair
    imported = blocks((DOCS / "importers.md").read_text(encoding="utf-8"), "yaml")
    for _, text in others + imported:
        command("preview", write(text), "--lr", 0.1, "--steps-per-epoch", 100)
