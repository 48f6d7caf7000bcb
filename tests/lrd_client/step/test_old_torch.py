import gc
import sys

import pytest
import torch

from support.trainer import Trainer


@pytest.mark.parametrize(("version", "wrapped"), [("2.6.0", True), ("2.7.1+cu126", True), ("2.10.0", False)])
def test_an_old_torch_gets_the_compilers_own_wrapper_around_the_hooks(monkeypatch, version, wrapped):
    run = Trainer(attached=False)
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    run.attach()
    assert run.update() == 0.1
    (hook,) = run.optimizer._optimizer_step_pre_hooks.values()
    assert hasattr(hook, "__wrapped__") == wrapped


def test_updates_drop_no_reference_to_none():
    run = Trainer()
    run.update(20)
    gc.collect()  # earlier tests' garbage holds references too
    before = sys.getrefcount(None)
    run.update(1000)
    assert sys.getrefcount(None) > before - 1000
