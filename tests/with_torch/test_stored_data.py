"""What earlier versions have pickled still opens.

The fixture was written by fsdpc 0.1.0 on torch 2.11, from a model of one `nn.Linear(2, 2)`.
"""

from pathlib import Path

import pytest
import torch
from oracle import BF16, FP32

import fsdpc


@pytest.fixture
def stored():
    return torch.load(Path(__file__).parent / "fixtures" / "pickles_0.1.0.pt", weights_only=False)


def test_settings_and_functions_open(stored):
    assert stored["policy"] == fsdpc.MixedPrecisionPolicy(BF16, FP32)
    assert stored["dims"].shard_names == ("data",)
    assert stored["functions"] == [fsdpc.fully_shard, fsdpc.clip_grad_norm_]


def test_a_summary_and_a_report_open_and_print(stored):
    assert "parameters=6" in repr(stored["summary"])
    assert "| Sequential | fp32   | bf16    | fp32 " in str(stored["summary"])
    assert stored["report"].units[0].gradient_dtypes == {"0.weight": (BF16,), "0.bias": (BF16,)}
    assert "| Sequential | bf16 " in str(stored["report"])


def test_an_optimizer_goes_on_stepping(stored):
    optimizer = stored["optimizer"]
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.ones(2)
    optimizer.step()
    assert optimizer.state[param]["step"] == 2
    torch.testing.assert_close(param.detach(), torch.zeros(2))


def test_a_layer_of_a_sharded_model_saves_and_loads(stored):
    layer = stored["layer"]
    layer.load_state_dict({name: 2 * value for name, value in layer.state_dict().items()})
    assert layer(torch.ones(2)).tolist() == [6, 14]
