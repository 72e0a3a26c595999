"""Muon, and which parameters it receives."""

import pytest
import torch

from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.optimizers import Muon
from radioformer_fast.training.trainer import Trainer


def test_muon_matches_pytorch():
    generator = torch.Generator().manual_seed(0)
    initial_matrices = [torch.randn(shape, generator=generator) for shape in ((24, 64), (64, 24), (24, 64))]
    actual_matrices = [torch.nn.Parameter(matrix.clone()) for matrix in initial_matrices]
    expected_matrices = [torch.nn.Parameter(matrix.clone()) for matrix in initial_matrices]
    optimizer = Muon(actual_matrices, torch.tensor(0.01), 0.05, torch.bfloat16)
    reference_optimizer = torch.optim.Muon(expected_matrices, 0.01, 0.05, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for actual, expected in zip(actual_matrices, expected_matrices, strict=True):
            actual.grad = torch.randn(actual.shape, generator=generator)
            expected.grad = actual.grad.clone()
        optimizer.step()
        reference_optimizer.step()
    for actual, expected, initial in zip(actual_matrices, expected_matrices, initial_matrices, strict=True):
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()


@pytest.mark.parametrize(
    ("model", "expected_adamw_layers"),
    [
        (
            "paper",
            {
                "model.patch_embedding.linear",
                "model.point_embedding.coordinates",
                "model.point_embedding.value",
                "model.decoder.to_pixels",
                "point_localization_head.1",
                "patch_localization_head.1",
            },
        ),
        (
            "guided",
            {
                "model.radioformer.point_embedding.coordinates",
                "model.radioformer.point_embedding.value",
                "model.radioformer.decoder.to_pixels",
                "model.patch_embedding",
                "model.coarse_embedding",
                "model.fine_embedding",
                "model.head_in",
                "model.head_out",
            },
        ),
    ],
)
def test_adamw_receives_the_vectors_and_the_input_and_output_layers(model, expected_adamw_layers):
    trainer = Trainer(TrainConfig(model=model), torch.device("cpu"))
    muon_parameters, adamw_parameters = (set(optimizer.param_groups[0]["params"]) for optimizer in trainer.optimizers)
    actual = {
        name.removesuffix(".weight")
        for name, parameter in trainer.parameters.items()
        if parameter.ndim > 1 and parameter in adamw_parameters
    }
    assert actual == expected_adamw_layers
    assert all(parameter.ndim > 1 for parameter in muon_parameters)
    assert muon_parameters ^ adamw_parameters == set(trainer.parameters.values())
