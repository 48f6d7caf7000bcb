import sys

import pytest
import torch

from support.trainer import Trainer


@pytest.mark.parametrize(("version", "asks"), [("2.6.0", False), ("2.7.1+cu126", False), ("2.10.0", True)])
def test_a_torch_whose_compiler_miscounts_references_is_never_asked(monkeypatch, version, asks):
    run, calls = Trainer(attached=False), []
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    monkeypatch.setattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: calls.append(1))
    run.attach()
    assert run.update() == 0.1
    assert bool(calls) == asks


def test_updates_drop_no_reference_to_none():
    run = Trainer()
    run.update(20)
    before = sys.getrefcount(None)
    run.update(1000)
    assert sys.getrefcount(None) > before - 1000
