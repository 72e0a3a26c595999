"""The `info` command."""

import warnings
from importlib import metadata

import torch

from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.inference.estimator_check import get_subject
from radioformer_fast.kernels import attention_check, backends, extension, self_check
from radioformer_fast.models.serialization import PRETRAINED_WEIGHTS
from radioformer_fast.utils.device import resolve_device

DISTRIBUTION_NAME = "radioformer-fast"


def run_info() -> None:
    """Report which backends are available and why the others are not, and run the GPU backends' self-checks."""
    device = resolve_device(None)
    print(f"{format_version()}, torch {torch.__version__}")
    print(f"GPU: {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'none'}")
    print(f"C++ extension: {extension.get_unavailable_reason() or 'built'}")
    print(f"CUDA extension: {extension.get_unavailable_reason('cuda') or 'built'}")

    statuses = _run_self_checks(device)
    failed_subjects = {subject for subject in statuses if (subject, device) in self_check.failures}
    for backend in backends.BACKENDS:
        print(f"{backend}: {_describe_backend(backend, failed_subjects)}")
    for subject, status in statuses.items():
        print(f"self-check of {subject}: {status}")
    has_network_failed = not failed_subjects.isdisjoint(_list_network_subjects())
    default_backend = "reference" if has_network_failed else backends.resolve_backend("auto", device)
    print(f"default: {default_backend} on {device}")


def format_version() -> str:
    """Returns the name and the version of the installed distribution."""
    return f"{DISTRIBUTION_NAME} {metadata.version(DISTRIBUTION_NAME)}"


def _describe_backend(backend: str, failed_subjects: set[str]) -> str:
    reason = backends.get_unavailable_reason(backend, resolve_device(None, backend))
    if reason:
        return f"unavailable: {reason}"
    if backend == "triton" and failed_subjects - {extension.SUBJECT}:
        return "unavailable: it failed a self-check"
    isa_name = backends.get_isa_name(backend)
    return f"works, with {isa_name}" if isa_name else "works"


def _list_network_subjects() -> list[str]:
    return [get_subject(path) for path in PRETRAINED_WEIGHTS.values()]


def _run_self_checks(device: torch.device) -> dict[str, str]:
    """Runs the known-answer checks that apply to `device`, and returns the status of each by its subject."""
    if device.type not in self_check.CHECKED_DEVICE_TYPES:
        return {}
    with warnings.catch_warnings(action="ignore"):  # the statuses repeat the warnings' text
        extension.should_use_extension("auto", torch.empty(0, device=device))
        backends.select_training_backend("auto", device)
        for model in PRETRAINED_WEIGHTS:
            Estimator(model, device=device)
    subjects = [extension.SUBJECT, attention_check.SUBJECT, *_list_network_subjects()]
    return {subject: self_check.get_status(subject, device) for subject in subjects}
