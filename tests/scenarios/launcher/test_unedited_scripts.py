"""Each kind of script, under the real `lrctl run`: left alone, steered, and resumed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import BIN

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]
SCRIPT = Path(__file__).with_name("unedited.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]


@pytest.mark.parametrize(
    ("start", "words", "ranks", "announced"),
    [
        (TORCHRUN, ["plain", "deepspeed"], 2, ["SGD and SGD", "a DeepSpeed engine"]),
        (
            [sys.executable],
            ["--spawn", "transformers", "lightning"],
            1,
            ["the transformers", "the Lightning"],
        ),
        (ACCELERATE, ["accelerate"], 1, ["SGD and SGD"]),
    ],
    ids=["torchrun", "spawn", "accelerate"],
)
def test_a_script_is_steered_through_a_resume(daemon, tmp_path, start, words, ranks, announced):
    kinds = [word for word in words if word != "--spawn"]
    environment = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "PATH": f"{BIN}:{os.environ['PATH']}"}

    def train():
        command = [BIN / "lrctl", "run", "--", *start, SCRIPT, folder, *words]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert all(f"attached to {what}" in result.stderr for what in announced), result.stderr
        assert "found nothing" not in result.stderr
        return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]

    (folder := tmp_path / "job").mkdir()
    for kind in kinds:
        daemon.signal_file(f"job-{kind}").write_text("0.5 --at 2 --for 3\n")
    total = 2 * 0.25 + 0.5  # two updates are exactly as they would be without lrd
    assert train() == [[-total, -total / 4]] * len(kinds) * ranks
    assert [(run.step, run.ranks) for run in daemon.control.runs()] == [(3, ranks)] * len(kinds)
    daemon.stop()  # so that only the checkpoint can carry the step and the override
    total += 2 * 0.5 + 0.25
    assert train() == [[-total, -total / 4]] * len(kinds) * ranks
