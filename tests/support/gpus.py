"""The suite sees no GPU, so that it runs alike on every machine. Only test_cuda.py, run by itself, sees one.

Where there is a GPU, frameworks ask for one a rank, and a process that has used autograd cannot fork.
"""

import os

_VISIBLE, _HIDDEN = "CUDA_VISIBLE_DEVICES", "HIDDEN_CUDA_DEVICES"


def pytest_configure(config):
    if not all("test_cuda.py" in argument for argument in config.args):
        os.environ.setdefault(_HIDDEN, os.environ.get(_VISIBLE, "all"))  # a worker inherits it
        os.environ[_VISIBLE] = ""


def environment_with_gpus():
    environment = dict(os.environ)
    environment[_VISIBLE] = environment.pop(_HIDDEN)
    if environment[_VISIBLE] == "all":
        del environment[_VISIBLE]
    return environment
