import re
import runpy
import sys
import warnings

import pytest

from support.paths import ROOT


@pytest.mark.parametrize("page", ["finder", "ema", "optimizer"])
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / f"{page}.md").read_text()
    for name, content in re.findall(r"```toml\n# (\S+)\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(content)
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert code
    with warnings.catch_warnings(action="error", category=UserWarning):
        exec(code, {})


def test_the_example_finds_a_rate_that_trains_its_network(tmp_path, monkeypatch):
    script = ROOT / "clients" / "examples" / "find_rate.py"
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / "finder.png")])
    example = runpy.run_path(str(script))
    example["hook"].close()
    assert example["accuracy"] > 0.95
    assert (tmp_path / "finder.png").exists()
