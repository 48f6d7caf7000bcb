import pytest
import torch

from lrd_client._torch import lerp


@pytest.mark.parametrize("room", [1, 7, 64, 10_000])
def test_pieces_give_what_whole_widened_weights_would(monkeypatch, room):
    monkeypatch.setattr(lerp, "_PIECE_ON_THE_CPU", room)
    torch.manual_seed(0)
    weights = [torch.randn(shape).bfloat16() for shape in [(), (0,), (3,), (8, 8), (5, 13), (2,)]]
    weights.append(torch.randn(4, 6).bfloat16().T)
    averages = [torch.randn_like(weight, dtype=torch.float32) for weight in weights]
    expected = [average.lerp(weight.float(), 0.25) for average, weight in zip(averages, weights, strict=True)]
    lerp.move_towards(averages, weights, 0.25)
    torch.testing.assert_close(averages, expected, rtol=1e-6, atol=1e-7)
