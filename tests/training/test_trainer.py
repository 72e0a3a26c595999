"""Training steps: convergence, host synchronization, compilation and checkpoints."""

import dataclasses

import pytest
import torch
from helpers import DEVICE, record_host_operations

import radioformer_fast as rf
from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.data.batches import MAX_FULL_BATCH_K
from radioformer_fast.training.data.hdf5_dataset import Hdf5Dataset
from radioformer_fast.training.data.hdf5_loader import open_training_maps
from radioformer_fast.training.data.workloads import make_workload
from radioformer_fast.training.experiments.presets import REDUCED_WIDTHS
from radioformer_fast.training.trainer import Trainer
from radioformer_fast.utils import tensor_file

TINY_CONFIG = TrainConfig(steps=4, views=2, cities=1, maps=2)
MODEL_VARIANTS = [
    *((model, {"width": width}) for model, width in REDUCED_WIDTHS.items()),
    ("paper", {"width": 32, "fusion": "channel", "combine": "concat", "positions": "learnable"}),
    ("paper", {"width": 32, "fusion": "concat", "positions": "none", "reverse": True}),
]


@pytest.mark.slow
def test_default_backend_converges_like_the_reference(simulated_dataset):
    def compute_loss_curve(backend):
        trainer = Trainer(dataclasses.replace(TINY_CONFIG, precision="fp32"), DEVICE, backend)
        return torch.stack([trainer.train_step(simulated_dataset, 9, step % 2, 5e-4) for step in range(12)])

    actual = compute_loss_curve("auto")
    expected = compute_loss_curve("reference")
    torch.testing.assert_close(expected, actual, rtol=0.03, atol=0)
    max_loss_ratios = actual.new_tensor([1, 0.9, 0.9])  # of the RMSE and the two cross-entropies
    assert (actual[-2:].sum(0) < actual[:2].sum(0) * max_loss_ratios).all()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "options"), MODEL_VARIANTS, ids=str)
def test_each_model_converges_and_its_weights_load(hdf5_dataset_path, tmp_path, model, options):
    trainer = Trainer(TrainConfig(cities=1, maps=1, model=model, options=options, method="paper"), DEVICE)
    source = open_training_maps([Hdf5Dataset(hdf5_dataset_path)], DEVICE)
    errors = [trainer.train_step(source, 9, 0, 3e-3)[0] for _ in range(12)]
    assert errors[-1] < 0.97 * errors[0]

    weights_path = tmp_path / "weights"
    rf.save_model(trainer.model, weights_path, {"recipe": {"model": model, "options": options}})
    workload = make_workload(2, None)
    loaded_model = rf.load_model(weights_path).requires_grad_(False)
    single_maps = [
        loaded_model(buildings[None], points[None], values[None])
        for buildings, points, values in zip(*workload, strict=True)
    ]
    expected = torch.cat(single_maps).clamp(0, 1)
    actual = rf.Estimator(weights_path).prepare(workload.buildings)(workload.points, workload.values).values
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_step_does_not_synchronize_with_the_host(simulated_dataset):
    trainer = Trainer(TINY_CONFIG, DEVICE)
    trainer.update_parameters(simulated_dataset, 9)
    assert record_host_operations(lambda: trainer.update_parameters(simulated_dataset, 9)) == set()


@pytest.fixture
def reset_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.usefixtures("reset_compiler")
def test_one_compilation_serves_every_k_and_matches_eager(simulated_dataset):
    graphs = []

    def compile_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    config = dataclasses.replace(TINY_CONFIG, cities=2, precision="fp32", options={"width": 32})
    compiled_trainer = Trainer(config, DEVICE)
    compiled_trainer.compile(compile_graph)
    eager_trainer = Trainer(config, DEVICE)
    # The set count falls from 24 to `config.maps`. The last two K run eagerly.
    for seed, k in enumerate((9, 2, 25, 144, 1, MAX_FULL_BATCH_K + 6)):
        actual = compiled_trainer.train_step(simulated_dataset, k, seed, 1e-3)
        expected = eager_trainer.train_step(simulated_dataset, k, seed, 1e-3)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    assert len(graphs) == 1


@pytest.mark.slow
def test_checkpoint_without_newer_settings_resumes(simulated_dataset, tmp_path):
    """The metadata is that of release 0.1.0: six settings, no data identity, and other curve columns."""
    checkpoint_path = tmp_path / "checkpoint.safetensors"
    trainer = Trainer(TINY_CONFIG, DEVICE)
    next(trainer.run(simulated_dataset))
    trainer.save(checkpoint_path)
    settings = {"steps": 4, "views": 2, "cities": 1, "maps": 2, "rate": 2e-3, "seed": 0}
    metadata = {"recipe": settings, "curve": [{"step": 1, "real_rmse": 0.1}], "step": 1, "cpu_seconds": 1.0}
    tensors = tensor_file.load_tensor_file(checkpoint_path, "checkpoint").tensors
    tensor_file.save_tensor_file(checkpoint_path, "checkpoint", tensors, metadata)

    resumed_trainer = Trainer(TINY_CONFIG, DEVICE)
    resumed_trainer.resume(checkpoint_path)
    actual = next(resumed_trainer.run(simulated_dataset))
    expected = next(trainer.run(simulated_dataset))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(resumed_trainer.parameters, trainer.parameters)
