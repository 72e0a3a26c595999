"""Evaluation results as Markdown and CSV, beside the published metrics."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from radioformer_fast.training.data.hdf5_dataset import ORIGIN_RADIOMAPSEER
from radioformer_fast.training.evaluation.evaluator import EvaluationResult
from radioformer_fast.training.evaluation.metrics import psnr
from radioformer_fast.utils.atomic_io import write_atomically, write_csv

from .published_results import Metrics, get_published_metrics

type TableRow = Mapping[str, object]

MARKDOWN_DECIMALS = {"rmse": 4, "ssim": 4, "psnr": 2}
CSV_DECIMALS = 6
RESULTS_HEADER = (
    *("Model", "Subset", "Sampler", "Points", "RMSE", "SSIM", "PSNR"),
    "The paper's RadioFormer or same baseline",
)


def describe_protocol_mismatch(result: EvaluationResult) -> str:
    """Returns why `result` is not comparable with the paper's metrics, or "" if it is."""
    dataset = result.dataset
    split_name = result.config.split_name
    reasons = []
    if dataset.origin != ORIGIN_RADIOMAPSEER:
        reasons.append(dataset.origin)
    if dataset.split_scheme == "radiounet":
        reasons.append("RadioUNet's split")
    if split_name != "test" or result.map_count < len(dataset.get_split_indices("test")):
        reasons.append(f"{result.map_count:,} maps of the part '{split_name}'")
    if result.training_city_count:
        reasons.append(f"the weights or their walls were FITTED ON {result.training_city_count} of these cities")
    return "NOT the paper's test data: " + "; ".join(reasons) if reasons else ""


def build_result_row(result: EvaluationResult) -> TableRow:
    """Returns the CSV row that summarizes `result`."""
    row = _build_key_columns(result)
    row |= {name: round(value, CSV_DECIMALS) for name, value in result.compute_metrics().items()}
    published = _find_published_metrics(result)
    row |= {f"paper_{name}": getattr(published, name) if published else "" for name in Metrics._fields}
    return row | {
        "maps": result.map_count,
        "runs": result.config.run_count,
        "seed": result.config.seed,
        "data": describe_protocol_mismatch(result) or ORIGIN_RADIOMAPSEER,
    }


def generate_per_map_rows(result: EvaluationResult) -> Iterator[TableRow]:
    """Yields one CSV row per map and run of `result`."""
    scores = result.scores
    key_columns = _build_key_columns(result)
    for run_index, map_id, mse, ssim in zip(
        scores.run_indices, scores.map_ids, scores.mse.tolist(), scores.ssim.tolist(), strict=True
    ):
        rmse = math.sqrt(mse)
        yield key_columns | {
            "run": run_index,
            "city": map_id.city,
            "transmitter": map_id.transmitter,
            "rmse": round(rmse, CSV_DECIMALS),
            "ssim": round(ssim, CSV_DECIMALS),
            "psnr": round(psnr(rmse), CSV_DECIMALS),
        }


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    separator = ["---"] * len(header)
    return "".join(f"| {' | '.join(map(_escape_cell, row))} |\n" for row in (header, separator, *rows))


def format_results_table(results: Sequence[EvaluationResult]) -> str:
    """Returns a Markdown table, with a footnote for each distinct mismatch with the paper's protocol."""
    footnote_marks: dict[str, str] = {}
    rows = []
    for result in results:
        mismatch = describe_protocol_mismatch(result)
        mark = footnote_marks.setdefault(mismatch, "†" * (len(footnote_marks) + 1)) if mismatch else ""
        rows.append(
            [
                f"{result.predictor.label} {mark}",
                result.dataset.subset,
                result.config.sampler,
                result.config.point_count,
                *_format_metrics(result),
                " / ".join(map(str, _find_published_metrics(result) or ())),
            ]
        )
    run_count = results[0].config.run_count
    caption = f"Mean ± standard deviation of {run_count} runs." if run_count > 1 else "Scores of 1 run."
    footnotes = "".join(f"\n**{mark} {mismatch}.**\n" for mismatch, mark in footnote_marks.items())
    return f"{format_markdown_table(RESULTS_HEADER, rows)}\n{caption}\n{footnotes}"


def save_table(path: Path, text: str, rows: Sequence[TableRow]) -> None:
    """Writes `text` to `path` with the suffix .md, and `rows` to `path` with the suffix .csv."""
    with write_atomically(path.with_suffix(".md")) as temporary_path:
        temporary_path.write_text(text, "utf-8")
        write_csv(path.with_suffix(".csv"), rows)


def _build_key_columns(result: EvaluationResult) -> dict[str, object]:
    return {
        "model": result.predictor.label,
        "subset": result.dataset.subset,
        "sampler": result.config.sampler,
        "points": result.config.point_count,
    }


def _find_published_metrics(result: EvaluationResult) -> Metrics | None:
    config = result.config
    return get_published_metrics(result.predictor, result.dataset.subset, config.sampler, config.point_count)


def _format_metrics(result: EvaluationResult) -> Iterator[str]:
    """Yields RMSE, SSIM and PSNR, each with its standard deviation if there are several runs."""
    metrics = {name: round(value, CSV_DECIMALS) for name, value in result.compute_metrics().items()}
    for name, decimals in MARKDOWN_DECIMALS.items():
        mean = f"{metrics[name]:.{decimals}f}"
        std = f"{metrics[f'{name}_spread']:.{decimals}f}"
        yield f"{mean} ± {std}" if result.config.run_count > 1 else mean


def _escape_cell(value: object) -> str:
    single_line = " ".join(str(value).split())
    return re.sub(r"[\\|<>\[\]*`&]", r"\\\g<0>", single_line)
