"""The emulated int8 and bf16 arithmetic, and the selection of int8 layers."""

import copy

import pytest
import torch
from helpers import compute_max_rmse

import radioformer_fast as rf
from radioformer_fast.kernels import cpu
from radioformer_fast.kernels.backends import has_bf16
from radioformer_fast.kernels.cpu.packed_linear import PackedLinear, quantize_weights
from radioformer_fast.models.radioformer import EMBED_DIM, PATCH_COUNT
from radioformer_fast.training import quantization
from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.data.workloads import make_workload, simulate_city
from radioformer_fast.training.trainer import Trainer

pytestmark = pytest.mark.skipif(bool(cpu.get_unavailable_reason()), reason="needs the CPU backend")


@pytest.fixture(scope="module")
def model():
    return rf.load_model("paper", backend="reference").requires_grad_(False)


@pytest.fixture(scope="module")
def trials():
    return quantization.sample_trials(simulate_city(seed) for seed in range(3))


def compute_max_trial_rmse(model, int8_layers, trials):
    fused_model = quantization.fuse_emulated(model, int8_layers)
    return max(compute_max_rmse(fused_model(*trial), model(*trial)) for trial in trials)


def test_emulated_build_is_not_the_default_and_does_not_enable_bf16_training(monkeypatch):
    monkeypatch.delenv("RADIOFORMER_ISA", raising=False)
    assert cpu.get_kernels().name != cpu.EMULATED_ISA
    monkeypatch.setenv("RADIOFORMER_ISA", cpu.EMULATED_ISA)
    assert cpu.get_kernels().has_int8
    assert cpu.get_kernels().has_bf16_attention
    assert not has_bf16(torch.device("cpu"))


def test_int8_products_are_exact(isa):
    """Activations of 255 meet weights of ±127, so a sum of two products would saturate in 16 bits."""
    kernels = cpu.get_kernels()
    if not kernels.has_int8:
        pytest.skip(f"{kernels.name} has no int8 arithmetic")
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(-127, 128, (EMBED_DIM, 256), generator=generator).float()
    weight[:, :2] = 127
    weight[:, 2:4] = -127
    patches = torch.randint(2, (PATCH_COUNT, 256), generator=generator, dtype=torch.uint8)
    buildings = patches.view(16, 16, 16, 16).transpose(1, 2).contiguous()
    matrix = PackedLinear(kernels, weight, torch.zeros(EMBED_DIM), int8=True)
    positions = torch.zeros(PATCH_COUNT, EMBED_DIM)
    actual = torch.full((PATCH_COUNT, EMBED_DIM), torch.nan)
    kernels.patch_embedding(matrix.native, positions.data_ptr(), buildings.data_ptr(), 1, actual.data_ptr())
    # One unit of the integer sum is 1 / 255 of the output.
    torch.testing.assert_close(actual, patches.float() @ weight.T, rtol=0, atol=0.5 / 255)


def test_bf16_attention_rounds_ties_to_even(isa):
    """With one key the output is the value, as the block's bf16 products round it."""
    kernels = cpu.get_kernels()
    if not kernels.has_bf16_attention:
        pytest.skip(f"{kernels.name} has no bf16 arithmetic")
    query = torch.zeros(1, 1, 32, dtype=torch.bfloat16)  # its dtype selects the bf16 products
    value = (1 + torch.arange(32) / 512).view(1, 1, 32)  # steps of a quarter of bf16's spacing
    value[..., 16:] *= -1
    actual = torch.full_like(value, torch.nan)
    kernels.attention([*map(cpu.to_head_tensor_view, (query, query, value, actual))], (1, 1, 0), (1, 1, 0), 1, 32, 0)
    torch.testing.assert_close(actual, value.bfloat16().float(), rtol=2e-4, atol=0)


def test_rounded_weights_stay_on_the_int8_grid_in_fp16(model):
    model = copy.deepcopy(model)
    layer = model.fusion_block.input_projection
    layer.weight.add_(torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(0)) / 100)
    quantization.round_weights_to_int8(model)
    weight = layer.weight.half().float() * model.fusion_block.norm.weight.half()
    quantized_values, scale = quantize_weights(weight, int8=True)
    assert (weight / scale[:, None] - quantized_values).abs().max() < 0.15


def test_rounding_reduces_the_int8_error():
    buildings, points, values = make_workload(4, 9).to_padded_inputs()
    untrained_model = Trainer(TrainConfig(), torch.device("cpu"), "reference").model.requires_grad_(False)
    int8_layers = rf.load_model("paper").metadata["narrow"]

    def compute_int8_error():
        actual = quantization.fuse_emulated(untrained_model, int8_layers)(buildings.byte(), points, values)
        expected = untrained_model(buildings, points, values)
        return (actual - expected).norm()

    unrounded_error = compute_int8_error()
    quantization.round_weights_to_int8(untrained_model)
    assert compute_int8_error() < 0.9 * unrounded_error


def test_time_savings_count_multiply_adds(model):
    savings = quantization.estimate_time_savings(model)
    assert set(savings) == set(quantization.list_quantizable_layers(model))
    assert savings["fusion_block.output_projection"] == PATCH_COUNT * EMBED_DIM * EMBED_DIM
    assert savings["decoder.fine"] == 64 * 64 * 9 * 32 * 32
    expected_attention_saving = 4 * quantization.NOMINAL_POINT_COUNT * PATCH_COUNT * EMBED_DIM
    assert savings["cross_block"] == expected_attention_saving
    assert savings["reverse_block"] == expected_attention_saving


@pytest.mark.slow
def test_selection_removes_a_sensitive_layer_and_keeps_the_rest(model, trials, monkeypatch):
    """An outlier channel that its weights ignore takes most of one layer's int8 range, and changes no fp32 result."""
    monkeypatch.setenv("RADIOFORMER_ISA", "avx2")  # which has no int8 arithmetic
    monkeypatch.setattr(quantization, "RESERVE_FRACTION", 0)
    model = copy.deepcopy(model)
    model.decoder.coarse[0].bias[0] = 300
    model.decoder.coarse[1].weight.view(64, 9, 64)[..., 0] = 0
    tolerance = 0.002
    all_layers = quantization.list_quantizable_layers(model)
    assert compute_max_trial_rmse(model, all_layers, trials) > tolerance
    int8_layers = quantization.select_int8_layers(model, trials=trials, tolerance=tolerance)
    assert set(all_layers) - set(int8_layers) == {"decoder.coarse.1"}
    assert compute_max_trial_rmse(model, int8_layers, trials) < tolerance


def test_reserve_takes_the_first_layers_that_fit():
    savings = {"first": 2, "too_large": 90, "second": 3, "over_budget": 5}
    assert quantization.drop_reserved_layers(list(savings), savings) == ["too_large", "over_budget"]


def test_selection_rejects_empty_trials(model):
    with pytest.raises(ValueError, match="at least one trial"):
        quantization.select_int8_layers(model, trials=[])
