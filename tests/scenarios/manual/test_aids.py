import runpy
import sys

from support.paths import ROOT


def test_the_example_finds_a_rate_that_trains_its_network(tmp_path, monkeypatch):
    script = ROOT / "clients" / "examples" / "find_rate.py"
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / "finder.png")])
    example = runpy.run_path(str(script))
    example["hook"].close()
    assert example["accuracy"] > 0.95
    assert (tmp_path / "finder.png").exists()
