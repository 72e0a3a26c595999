"""Reproduces the paper's tables and figures. Datasets and training runs are kept, so the pipeline can resume."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from radioformer_fast.models.registry import GUIDED_SPEC, PAPER_SPEC
from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.data import conversion
from radioformer_fast.training.data.hdf5_dataset import Hdf5Dataset, write_dataset
from radioformer_fast.training.evaluation.batches import EvaluationConfig
from radioformer_fast.training.evaluation.evaluator import EvaluationResult, evaluate_predictor
from radioformer_fast.training.evaluation.predictors import (
    INTERPOLATION_METHODS,
    Predictor,
    build_predictor,
    load_network_predictor,
)
from radioformer_fast.training.run import read_metric_history, run_training
from radioformer_fast.training.trainer import Trainer

from . import figures, tables
from .model_costs import measure_model_cost
from .presets import PRESETS
from .published_results import DEFAULT_POINT_COUNT, TRANSFER_METRICS

SUBSETS = ("DPM", "IRT2", "IRT4")
IRT4_TRANSMITTER_COUNT = 2  # per city, as in RadioMapSeer
UNTRAINED_PREDICTORS = (*INTERPOLATION_METHODS, GUIDED_SPEC.name)  # evaluated without a training run
FIGURE_6_POINT_COUNTS = (5, 9, 100, 1000)
FIGURE_NUMBERS = range(3, 8)
FINE_TUNING_STEP_DIVISOR = 50
MIN_FINE_TUNING_STEPS = 8
FINE_TUNING_RATE_DIVISOR = 4


class ExperimentPipeline:
    """Writes datasets, training runs, tables, figures and a README.md to `output_directory`.

    source: a RadioMapSeer directory or zip file, or None to simulate the maps.
    preset_name: a key of PRESETS.
    """

    def __init__(self, source: Path | None, output_directory: Path, preset_name: str, device: torch.device) -> None:
        self.source = source
        self.output_directory = output_directory.resolve()
        self.preset = PRESETS[preset_name]
        self.device = device
        self.report_sections: list[str] = []
        self.validation_rows: dict[str, tables.TableRow] = {}  # by run name
        self.results: dict[tuple[str, str, EvaluationConfig], EvaluationResult] = {}
        _claim_directory(output_directory, f"{preset_name} on {source.resolve() if source else 'simulated maps'}")
        self.datasets = {subset: self._prepare_dataset(subset) for subset in SUBSETS}

    def run(self) -> Path:
        """Runs every experiment, and returns the path of the report."""
        base_runs = [self._train_model(model) for model in self.preset.models]
        point_counts = sorted({DEFAULT_POINT_COUNT, *self.preset.evaluation_point_counts})
        predictors_by_sampler = self._compare_samplers()
        self._evaluate_transfer()
        self._vary_evaluation_point_count(base_runs, point_counts)
        self._vary_training_point_count()
        self._measure_costs(base_runs)
        self._evaluate_ablations(base_runs)
        self._add_rows("learning", "Validation RMSE before and after training", list(self.validation_rows.values()))
        self._plot_examples(predictors_by_sampler, point_counts)
        self._plot_attention()
        return self._write_report()

    def _compare_samplers(self) -> dict[str, list[str]]:
        """Writes Table I, and returns the predictor names for each sampler."""
        predictors_by_sampler = {}
        for sampler in self.preset.samplers:
            run_names = [self._train_model(model, sampler=sampler) for model in self.preset.models]
            predictors_by_sampler[sampler] = [*run_names, *UNTRAINED_PREDICTORS]
        results = [
            self._evaluate_predictor(name, sampler=sampler)
            for sampler, names in predictors_by_sampler.items()
            for name in names
        ]
        self._add_results("table1", "Table I: samplers", results)
        return predictors_by_sampler

    def _evaluate_transfer(self) -> None:
        results = []
        for model in self.preset.models:
            if model not in TRANSFER_METRICS:
                continue
            for subsets in (("DPM",), ("DPM", "IRT2")):
                pretrained_run = self._train_model(model, subsets)
                results.append(self._evaluate_predictor(pretrained_run, "IRT4"))
                fine_tuned_run = self._fine_tune_model(model, pretrained_run, "IRT4")
                results.append(self._evaluate_predictor(fine_tuned_run, "IRT4"))
        self._add_results("table2", "Table II: zero-shot and fine-tuned on IRT4", results)

    def _vary_evaluation_point_count(self, base_runs: Sequence[str], point_counts: Sequence[int]) -> None:
        results = [
            self._evaluate_predictor(name, point_count=point_count)
            for name in (*base_runs, *UNTRAINED_PREDICTORS)
            for point_count in point_counts
        ]
        self._add_results("table3", "Table III: trained with 9 points", results)
        figures.plot_metrics_by_point_count(self.output_directory / "figure7.png", results, "Trained with 9 points")

    def _vary_training_point_count(self) -> None:
        results = [
            self._evaluate_predictor(self._train_model(model, point_count=point_count), point_count=point_count)
            for model in self.preset.models
            for point_count in sorted({DEFAULT_POINT_COUNT, *self.preset.training_point_counts})
        ]
        self._add_results("figure5", "Fig. 5: trained at each count", results)
        figures.plot_metrics_by_point_count(self.output_directory / "figure5.png", results, "Trained at each count")

    def _measure_costs(self, base_runs: Sequence[str]) -> None:
        rows = [measure_model_cost(name, str(self._get_weights_path(name)), self.device) for name in base_runs]
        rows.append(measure_model_cost(GUIDED_SPEC.name, GUIDED_SPEC.name, self.device))
        self._add_rows("table4", f"Table IV: cost on {self.device.type}", rows)

    def _evaluate_ablations(self, base_runs: Sequence[str]) -> None:
        ablation_runs = [
            self._train_model(model, options={option_name: value})
            for model, option_name, value in self.preset.ablations
        ]
        results = [self._evaluate_predictor(name) for name in (*base_runs, *ablation_runs)]
        self._add_results("tables5-7", "Tables V to VII: ablations", results)

    def _plot_examples(self, predictors_by_sampler: Mapping[str, Sequence[str]], point_counts: Sequence[int]) -> None:
        """Writes Fig. 3, with one row per sampler, and Fig. 6, with one row per point count."""
        config = self.preset.evaluation_config
        sampler_rows = [
            (replace(config, sampler=sampler), [self._load_predictor(name) for name in names])
            for sampler, names in predictors_by_sampler.items()
        ]
        figures.plot_comparison(self.output_directory / "figure3.png", self.datasets["DPM"], sampler_rows)
        _, base_predictors = sampler_rows[0]
        point_count_rows = [
            (replace(config, point_count=point_count), base_predictors)
            for point_count in point_counts
            if point_count in FIGURE_6_POINT_COUNTS
        ]
        figures.plot_comparison(self.output_directory / "figure6.png", self.datasets["DPM"], point_count_rows)

    def _plot_attention(self) -> None:
        sampler = self.preset.samplers[-1]
        weights_path = self._get_weights_path(self._train_model(PAPER_SPEC.name, sampler=sampler))
        config = replace(self.preset.evaluation_config, sampler=sampler)
        figures.plot_attention(self.output_directory / "figure4.png", self.datasets["DPM"], config, str(weights_path))

    def _write_report(self) -> Path:
        image_links = "".join(f"![Fig. {number}](figure{number}.png)\n" for number in FIGURE_NUMBERS)
        report_path = self.output_directory / "README.md"
        report_path.write_text("\n".join(["# The paper's experiments\n", *self.report_sections, image_links]), "utf-8")
        return report_path

    def _prepare_dataset(self, subset: str) -> Hdf5Dataset:
        """Converts or simulates `subset`, unless its file exists."""
        path = self.output_directory / f"{subset}.h5"
        if not path.exists():
            if self.source:
                spec = conversion.build_converted_spec(self.source, subset)
            else:
                preset = self.preset
                transmitter_count = IRT4_TRANSMITTER_COUNT if subset == "IRT4" else preset.simulated_transmitter_count
                spec = conversion.build_simulated_spec(None, subset, preset.simulated_city_count, transmitter_count, 0)
            write_dataset(path, spec, "paper")
        return Hdf5Dataset(path)

    def _get_weights_path(self, run_name: str) -> Path:
        return self.output_directory / "runs" / run_name / "weights.safetensors"

    def _build_train_config(self, model: str, options: Mapping[str, str | int]) -> TrainConfig:
        width_option = {"width": self.preset.widths[model]} if model in self.preset.widths else {}
        return replace(self.preset.train_config, model=model, options={**width_option, **options})

    def _train_model(
        self,
        model: str,
        subsets: Sequence[str] = ("DPM",),
        *,
        sampler: str | None = None,
        point_count: int | None = None,
        options: Mapping[str, str | int] | None = None,
    ) -> str:
        """Trains `model` from scratch unless its weights exist, and returns the run name.

        The name lists the config keys that differ from the preset. A resumed pipeline finds its runs by name.
        """
        options = options or {}
        defaults = self._build_train_config(model, options)
        config = replace(defaults, sampler=sampler or defaults.sampler, points=point_count or defaults.points)
        changes = {key: getattr(config, key) for key in ("sampler", "points")}
        changes = {key: value for key, value in changes.items() if value != getattr(defaults, key)}
        run_name = "_".join([model, *subsets, *(f"{key}={value}" for key, value in {**changes, **options}.items())])
        self._complete_run(run_name, config, subsets)

        history = read_metric_history(self._get_weights_path(run_name).parent)
        self.validation_rows[run_name] = {
            "run": run_name,
            "steps": config.steps,
            "before": history[0]["validation_rmse"],
            "after": history[-1]["validation_rmse"],
        }
        return run_name

    def _fine_tune_model(self, model: str, pretrained_run: str, subset: str) -> str:
        """Fine-tunes the weights of `pretrained_run` on `subset`, and returns the new run name."""
        defaults = self._build_train_config(model, {})
        config = replace(
            defaults,
            start=str(self._get_weights_path(pretrained_run)),
            steps=max(defaults.steps // FINE_TUNING_STEP_DIVISOR, min(defaults.steps, MIN_FINE_TUNING_STEPS)),
            rate=defaults.rate / FINE_TUNING_RATE_DIVISOR,
        )
        run_name = f"{pretrained_run}_{subset}"
        self._complete_run(run_name, config, [subset])
        return run_name

    def _complete_run(self, run_name: str, config: TrainConfig, subsets: Sequence[str]) -> None:
        """Starts or resumes a training run, unless its weights exist."""
        weights_path = self._get_weights_path(run_name)
        if weights_path.exists():
            return
        print(f"Training {run_name}", flush=True)
        dataset_paths = [self.datasets[subset].path for subset in subsets]
        if run_training(Trainer(config, self.device), dataset_paths, weights_path.parent) is None:
            raise RuntimeError("stopped and saved: run the same command to resume")

    def _load_predictor(self, name: str) -> Predictor:
        """name: a run name, or one of UNTRAINED_PREDICTORS."""
        if name in UNTRAINED_PREDICTORS:
            return build_predictor(name, device=self.device)
        return load_network_predictor(str(self._get_weights_path(name)), name, device=self.device)

    def _evaluate_predictor(
        self, name: str, subset: str = "DPM", *, sampler: str | None = None, point_count: int | None = None
    ) -> EvaluationResult:
        """Results are cached, because several tables share rows."""
        defaults = self.preset.evaluation_config
        config = replace(defaults, sampler=sampler or defaults.sampler, point_count=point_count or defaults.point_count)
        key = (name, subset, config)
        if key not in self.results:
            self.results[key] = evaluate_predictor(self._load_predictor(name), self.datasets[subset], config)
        return self.results[key]

    def _add_results(self, file_stem: str, title: str, results: Sequence[EvaluationResult]) -> None:
        rows = [tables.build_result_row(result) for result in results]
        self._add_section(file_stem, title, tables.format_results_table(results), rows)

    def _add_rows(self, file_stem: str, title: str, rows: Sequence[tables.TableRow]) -> None:
        header = [column.replace("_", " ") for column in rows[0]]
        text = tables.format_markdown_table(header, [list(row.values()) for row in rows])
        self._add_section(file_stem, title, text, rows)

    def _add_section(self, file_stem: str, title: str, text: str, rows: Sequence[tables.TableRow]) -> None:
        section = f"## {title}\n\n{text}"
        self.report_sections.append(section)
        tables.save_table(self.output_directory / file_stem, section, rows)


def _claim_directory(directory: Path, description: str) -> None:
    """Creates `directory`, or checks that it is empty or that its chain.txt has the same `description`."""
    directory.mkdir(parents=True, exist_ok=True)
    marker_path = directory / "chain.txt"
    if marker_path.exists():
        stored_description = marker_path.read_text("utf-8")
        if stored_description != description:
            raise ValueError(
                f"{directory} holds the experiments '{stored_description}', not '{description}': "
                "choose another directory"
            )
    elif any(directory.iterdir()):
        raise ValueError(f"{directory} is not empty: choose another directory")
    marker_path.write_text(description, "utf-8")
