"""The baseline networks."""

import pytest
import torch

from radioformer_fast.models.registry import build_model


@pytest.mark.parametrize(
    ("model_name", "expected"),
    [("unet", 0.22e6), ("cbam", 0.23e6), ("swin-unet", 27.2e6), ("pixel-transformer", 23.6e6), ("radiounet", 13.3e6)],
)
def test_baseline_has_published_parameter_count(model_name, expected):
    with torch.device("meta"):
        model = build_model(model_name, {})
    actual = sum(parameter.numel() for parameter in model.parameters())
    assert actual == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize("model_name", ["unet", "cbam", "swin-unet", "radiounet"])
@torch.no_grad()
def test_image_baseline_responds_to_reading_value(model_name):
    torch.manual_seed(0)
    model = build_model(model_name, {"width": 16}).eval()
    buildings = torch.zeros(3, 256, 256)
    points = torch.full((3, 1, 2), 100.0)
    values = torch.tensor([[0], [0.3], [0.6]])
    zero_output, weak_output, strong_output = model(buildings, points, values)
    assert (strong_output - weak_output).norm() > 0.3 * (weak_output - zero_output).norm() > 0
