"""The recipe of docs/cluster.md for a host without torch, but for the downloads."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.daemon import BIN, lrctl
from support.paths import ROOT
from support.trainer import Trainer


def recipes_requirements():
    page = (ROOT / "docs" / "cluster.md").read_text()
    (listing,) = re.findall(r"^(python3 -c .*) \\\n +\| .*pip install -r /dev/stdin$", page, re.MULTILINE)
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(listing, shell=True, cwd=ROOT, env=environment, text=True).split()


def with_dependencies(lines):
    """The names of the distributions that pip would install."""
    names, requirements = set(), [Requirement(line) for line in lines]
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        if name not in names and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            names.add(name)
            requirements += map(Requirement, importlib.metadata.requires(name) or [])
    return names


def test_the_daemon_and_lrctl_work_with_only_what_the_recipe_installs(stopped_daemon, tmp_path, monkeypatch):
    installed = with_dependencies(recipes_requirements()) | {"lrd"}
    absent = [
        module
        for module, owners in importlib.metadata.packages_distributions().items()
        if not installed & set(map(canonicalize_name, owners)) and module not in sys.stdlib_module_names
    ]
    assert {"torch", "numpy"} <= set(absent)
    Path(tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", "import torch"], capture_output=True).returncode == 1

    stopped_daemon.start()
    run = Trainer()
    run.update()
    assert run.during(lambda: lrctl("set", "0.05")).returncode == 0
    assert run.update() == 0.05
    schedule = tmp_path / "schedule.toml"
    schedule.write_text('lr = 0.1\n[[chain]]\nkind = "torch"\nname = "StepLR"\nargs = [5]\n')
    for words in ["status"], ["history"], ["keys", "list"], ["preview", schedule], ["doctor"]:
        result = lrctl(*words)
        assert (result.returncode, result.stderr) == (0, ""), (words, result.stdout)
