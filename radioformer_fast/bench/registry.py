"""The benchmark suites, and the cases that a config selects from them."""

from collections.abc import Iterator

from .harness import BenchmarkConfig, CaseSpec, format_case_label
from .suites import attention, end_to_end, guided, modules, points, startup, training_step

STARTUP_SUITE = "start"  # runs in subprocesses, so it has no `CaseSpec`
SUITES = {
    "estimate": end_to_end.generate_case_specs,
    "guided": guided.generate_case_specs,
    "module": modules.generate_case_specs,
    "attention": attention.generate_case_specs,
    "points": points.generate_case_specs,
    "training": training_step.generate_case_specs,
}


def select_startup_cases(config: BenchmarkConfig) -> list[str]:
    return [name for name in startup.MODELS_BY_CASE if config.matches_filter(STARTUP_SUITE, name)]


def select_case_specs(config: BenchmarkConfig) -> Iterator[tuple[str, CaseSpec]]:
    """Yields the suite name and spec of each selected case of SUITES."""
    for suite, generate_case_specs in SUITES.items():
        for spec in generate_case_specs(config):
            if config.matches_filter(suite, spec.name):
                yield suite, spec


def list_case_labels(config: BenchmarkConfig) -> list[str]:
    """Returns the "suite: case" labels in execution order. Raises ValueError if `config.only` matches none."""
    labels = [format_case_label(STARTUP_SUITE, name) for name in select_startup_cases(config)]
    labels += [format_case_label(suite, spec.name) for suite, spec in select_case_specs(config)]
    if not labels:
        raise ValueError(f"no case matches --only {config.only!r}: see `radioformer bench --list`")
    return labels
