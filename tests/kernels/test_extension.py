"""The bindings of the extension: keyword structs, the type stub, and the version check."""

import ast
import importlib.util
import weakref
from pathlib import Path

import pytest
import torch

from radioformer_fast.kernels import extension, physics_launch
from radioformer_fast.kernels.ops.posterior import LineOfSightParams

STUB_PATH = Path(__file__).parents[2] / "radioformer_fast/_C.pyi"
STUB_CLASSES = [node for node in ast.parse(STUB_PATH.read_text("utf-8")).body if isinstance(node, ast.ClassDef)]
PARAMS_CLASSES = [node for node in STUB_CLASSES if "_PhysicsKernelParams" in map(ast.unparse, node.bases)]


def make_kernel_sum_fields():
    """One point that coincides with one center of weight 2. `features` is not contiguous."""
    return {
        "features": torch.arange(20.0).view(1, 10, 2)[..., :1],
        "centers": torch.arange(0.0, 20, 2).view(1, 1, 10),
        "weights": torch.full((1, 1), 2.0),
        "reading_counts": torch.ones(1, dtype=torch.int64),
        "map_count": 1,
        "element_count": 1,
        "padded_reading_count": 1,
        "output": torch.empty(1, 5, 1),
    }


def test_params_retain_their_tensors_and_make_inputs_contiguous():
    fields = make_kernel_sum_fields()
    actual = fields["output"]
    weights_reference = weakref.ref(fields["weights"])
    params = extension.bindings.KernelSumParams(**fields)
    del fields
    assert weights_reference() is not None
    physics_launch.launch_kernel(params, torch.device("cpu"))
    torch.testing.assert_close(actual.flatten(), torch.tensor([2.0, 2, 2, 2, 1]), rtol=1e-3, atol=0)
    del params
    assert weights_reference() is None


def test_params_reject_missing_and_unknown_fields():
    fields = make_kernel_sum_fields()
    with pytest.raises(TypeError, match="KernelSumParams takes 8 fields, not 9"):
        extension.bindings.KernelSumParams(**fields, unknown=1)
    del fields["centers"]
    with pytest.raises(TypeError, match="KernelSumParams is missing the field centers"):
        extension.bindings.KernelSumParams(**fields)


def test_stub_declares_every_class():
    actual = {node.name for node in STUB_CLASSES if not node.name.startswith("_")}
    expected = {name for name, value in vars(extension.bindings).items() if isinstance(value, type)}
    assert actual == expected


@pytest.mark.parametrize("stub_class", PARAMS_CLASSES, ids=lambda node: node.name)
def test_stub_fields_construct_the_params(stub_class):
    placeholders = {
        "int": 0,
        "float": 0.5,
        "Tensor": torch.empty(0),
        "Tensor | None": None,
        "_BatchedTensor": (None, 0),
        "_LineOfSightParams": LineOfSightParams(1, 2, 3),
    }
    (constructor,) = stub_class.body
    fields = {field.arg: placeholders[ast.unparse(field.annotation)] for field in constructor.args.kwonlyargs}
    params_class = getattr(extension.bindings, stub_class.name)
    assert isinstance(params_class(**fields), params_class)


def test_outdated_extension_is_unavailable(monkeypatch):
    monkeypatch.setattr(extension.bindings, "INTERFACE_VERSION", extension.INTERFACE_VERSION - 1)
    reloaded = importlib.util.module_from_spec(extension.__spec__)
    extension.__spec__.loader.exec_module(reloaded)
    assert "out of date" in reloaded.get_unavailable_reason()
    assert not reloaded.should_use_extension("auto", torch.empty(0))
