"""The `evaluate` command."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from radioformer_fast.inference.options import BackendName
from radioformer_fast.models.registry import GUIDED_SPEC, PAPER_SPEC
from radioformer_fast.training.config import SAMPLERS
from radioformer_fast.utils.allocator import keep_freed_memory
from radioformer_fast.utils.atomic_io import validate_output_paths, write_csv

from .options import Backend, Device, parse_numbers

if TYPE_CHECKING:
    from radioformer_fast.training.evaluation.predictors import Predictor


def run_evaluate(
    data: Annotated[Path, Argument(help="An HDF5 set written by `radioformer data`.")],
    model: Annotated[
        list[str] | None, Option(help="guided, paper, kriging, idw, a weights file, or module:Class. Repeatable.")
    ] = None,
    weights: Annotated[
        list[Path] | None, Option(help="The weights file of a module:Class model. Give one for each, in order.")
    ] = None,
    predictions: Annotated[Path | None, Option(help="A directory of saved maps to score.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the table as both .md and .csv.")] = None,
    per_map: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write the scores of each model, map and run as CSV.")
    ] = None,
    sampler: Annotated[str, Option(help=f"Comma-separated samplers, from {','.join(SAMPLERS)}.")] = "random",
    points: Annotated[str, Option(metavar="K,...", help="Comma-separated numbers of readings per map.")] = "9",
    runs: Annotated[int, Option(min=1, help="The number of runs. Each samples different points.")] = 5,
    seed: Annotated[int, Option(min=0, help="The seed of the sampled points.")] = 0,
    part: Annotated[str, Option(help="The split to score: test, validation, train or all.")] = "test",
    limit: Annotated[int, Option(min=0, help="The maximum number of maps, evenly spaced; 0 scores all.")] = 0,
    export_points: Annotated[Path | None, Option(help="Write the sampled points as CSV.")] = None,
    figure: Annotated[Path | None, Option(help="Plot each model's estimate of one map.")] = None,
    attention: Annotated[Path | None, Option(help="Plot the first model's attention weights for each point.")] = None,
    device: Device = None,
    backend: Backend = "auto",
) -> None:
    """Score models or saved maps by RMSE, SSIM and PSNR, beside the paper's results."""
    from radioformer_fast.training.data.hdf5_dataset import Hdf5Dataset
    from radioformer_fast.training.evaluation import evaluator
    from radioformer_fast.training.evaluation.batches import EvaluationConfig
    from radioformer_fast.training.evaluation.predictors import load_saved_predictions
    from radioformer_fast.training.experiments import figures, tables

    keep_freed_memory()
    needs_default_model = not predictions and (per_map or not export_points)
    model_names = model or ([GUIDED_SPEC.name] if needs_default_model else [])
    weights_paths = weights or []
    table_paths = [output.with_suffix(".md"), output.with_suffix(".csv")] if output else []
    validate_output_paths(
        [*table_paths, *filter(None, (per_map, export_points, figure, attention))],
        [data, *map(Path, model_names), *weights_paths],
    )
    configs = [
        EvaluationConfig(sampler_name, point_count, runs, seed, part, limit)
        for sampler_name, point_count in itertools.product(_parse_samplers(sampler), _parse_point_counts(points))
    ]
    if predictions and len(configs) > 1:
        raise ValueError(f"--predictions needs one --sampler and one --points value, not {sampler!r} and {points!r}")

    dataset = Hdf5Dataset(data)
    predictors = _build_predictors(model_names, weights_paths, device, backend)
    if predictions:
        predictors.append(load_saved_predictions(predictions))
    if export_points:
        evaluator.export_points(export_points, dataset, configs)
        print(f"Wrote {export_points}")

    results = [
        evaluator.evaluate_predictor(predictor, dataset, config) for predictor in predictors for config in configs
    ]
    if results:
        table_text = tables.format_results_table(results)
        print(table_text)
        if output:
            tables.save_table(output, table_text, [tables.build_result_row(result) for result in results])
    if per_map:
        write_csv(per_map, [row for result in results for row in tables.generate_per_map_rows(result)])
    if figure:
        figures.plot_comparison(figure, dataset, [(config, predictors) for config in configs])
    if attention:
        figures.plot_attention(attention, dataset, configs[0], model[0] if model else PAPER_SPEC.name)


def _parse_samplers(text: str) -> list[str]:
    samplers = text.split(",")
    if not set(samplers) <= set(SAMPLERS):
        raise ValueError(f"--sampler takes {', '.join(SAMPLERS)}, not {text!r}")
    return samplers


def _parse_point_counts(text: str) -> list[int]:
    counts = parse_numbers(text, "--points", "K,...")
    if any(count % 1 or count < 1 for count in counts):
        raise ValueError(f"--points takes positive integers, not {text!r}")
    return [int(count) for count in counts]


def _build_predictors(
    model_names: Sequence[str], weights_paths: Sequence[Path], device: str | None, backend: BackendName
) -> "list[Predictor]":
    """Assigns `weights_paths` to the module:Class names in order. Without any, those models are untrained."""
    from radioformer_fast.training.evaluation.predictors import build_predictor, is_class_reference

    class_count = sum(map(is_class_reference, model_names))
    if weights_paths and len(weights_paths) != class_count:
        raise ValueError(
            f"--weights must be given once for each --model module:Class ({class_count}), not {len(weights_paths)} "
            "time(s). Pass any other weights file as --model"
        )
    remaining_paths = iter(weights_paths)
    predictors = []
    for name in model_names:
        path = next(remaining_paths, None) if is_class_reference(name) else None
        label = f"{name} ({path})" if path and model_names.count(name) > 1 else name
        predictors.append(build_predictor(name, path, label=label, device=device, backend=backend))
    return predictors
