"""Each pretrained model's RMSE on the GPU and on the CPU, and the RMSE between the two devices' maps."""

from pathlib import Path

import torch

from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.training.data.hdf5_dataset import Hdf5Dataset
from radioformer_fast.training.evaluation.batches import EvaluationConfig
from radioformer_fast.training.evaluation.predictors import wrap_estimator
from radioformer_fast.utils.atomic_io import write_csv
from radioformer_fast.utils.device import resolve_device


def compare_devices(dataset_path: Path, output_path: Path, max_map_count: int = 0) -> None:
    """Prints one row per model and writes the rows as CSV. Each test map is estimated from nine random readings.

    max_map_count: the number of evenly spaced test maps; 0 uses all.
    """
    dataset = Hdf5Dataset(dataset_path)
    config = EvaluationConfig(run_count=1, max_map_count=max_map_count)
    rows = []
    for model in ("paper", "guided"):
        row = _compare_model(model, dataset, config)
        print(row, flush=True)
        rows.append(row)
        write_csv(output_path, rows)


def _compare_model(model: str, dataset: Hdf5Dataset, config: EvaluationConfig) -> dict[str, object]:
    device = resolve_device(None)
    device_estimator = Estimator(model, device=device)
    predict_on_device = wrap_estimator(device_estimator)
    predict_on_cpu = wrap_estimator(Estimator(model, device="cpu"))

    batch_errors = []
    for batch, targets in config.generate_batches(dataset):
        device_maps = predict_on_device(batch)
        cpu_maps = predict_on_cpu(batch)
        differences = torch.stack([device_maps - targets, cpu_maps - targets, device_maps - cpu_maps])
        batch_errors.append(differences.square().mean((2, 3)))
    device_mse, cpu_mse, mse_between = torch.cat(batch_errors, 1)
    mean_squares = {
        "device_rmse": device_mse.mean(),
        "cpu_rmse": cpu_mse.mean(),
        "rmse_between": mse_between.mean(),
        "median_map_rmse_between": mse_between.median(),
        "max_map_rmse_between": mse_between.max(),
    }
    return {
        "model": model,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "backend": device_estimator.backend,
        "data": f"{dataset.origin}, {dataset.subset}",
        "map_count": len(device_mse),
        **{name: round(float(value.sqrt()), 6) for name, value in mean_squares.items()},
    }
