"""The replacement of reference modules by fused ones."""

import pytest
from torch import nn

from radioformer_fast.inference.fused.weight_folding import replace_modules


class FusedLinear(nn.Module):
    def __init__(self, option, source):
        super().__init__()
        self.arguments = (option, source)


class Linear(nn.Linear):
    """Has the name and the interface of a mapped class, but is not that class."""


def test_replace_modules_replaces_children_and_list_items():
    child = nn.Linear(1, 1)
    list_item = nn.Linear(1, 1)
    model = nn.ModuleDict({"child": child, "blocks": nn.ModuleList([list_item])})
    replace_modules(model, {nn.Linear: FusedLinear}, "option")
    assert model.child.arguments == ("option", child)
    assert model.blocks[0].arguments == ("option", list_item)


def test_replace_modules_rejects_unmapped_class_without_changing_model():
    model = nn.ModuleDict({"child": nn.Linear(1, 1), "blocks": nn.ModuleList([Linear(1, 1)])})
    with pytest.raises(TypeError, match=r"'blocks\.0' has no fused implementation"):
        replace_modules(model, {nn.Linear: FusedLinear}, "option")
    assert type(model.child) is nn.Linear
