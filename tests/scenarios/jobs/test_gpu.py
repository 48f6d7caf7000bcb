import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.gpus import environment_with_gpus
from support.paths import ROOT


def test_the_suite_and_what_it_starts_see_no_gpu():
    assert subprocess.check_output("echo ${CUDA_VISIBLE_DEVICES-all}", shell=True, text=True) == "\n"


@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs a CUDA GPU")
def test_the_cuda_tests_pass_in_a_process_that_sees_the_gpu():
    command = [sys.executable, "-m", "pytest", "-q", os.fspath(Path(__file__).with_name("test_cuda.py"))]
    assert subprocess.run(command, cwd=ROOT, env=environment_with_gpus()).returncode == 0
