"""Migration of tensor names from format 1 of weights and checkpoints to format 2."""

from torch import nn

# Maps a module attribute's name in format 1 to its name in format 2.
RENAMED_ATTRIBUTES = {
    # RadioFormer, its ablations and the guided model
    "former": "radioformer",
    "walls": "wall_classifier",
    "look": "input_layer",
    "judge": "mlp",
    "plan": "skip_encoder",
    "project": "input_projection",
    "merge": "output_projection",
    "building_memory": "building_key_values",
    "point_memory": "point_key_values",
    "pooled": "pooled_fusion",
    # Baselines
    "place_embedding": "position_embedding",
    "encoded": "encoder_norm",
    "shrink": "patch_merging",
    "grow": "patch_expanding",
    "grown": "expansion_norms",
    "join": "skip_fusion",
    "enlarge": "upsample",
    "channels": "channel_attention",
    "pixels": "spatial_attention",
    "first": "first_stage",
    "second": "second_stage",
    "last": "output_conv",
    # Loss modules, in checkpoints
    "net": "model",
    "point_head": "point_localization_head",
    "patch_head": "patch_localization_head",
}


def migrate_path(path: str, root: nn.Module, version: int) -> str:
    """Converts the dotted `path` of a submodule or tensor of `root` from format `version` to the current format.

    A component is renamed only if its parent module has no such attribute, so user-defined networks are unaffected.
    """
    if version > 1:
        return path
    names = []
    parent: object = root
    for name in path.split("."):
        current_name = name if hasattr(parent, name) else RENAMED_ATTRIBUTES.get(name, name)
        names.append(current_name)
        parent = getattr(parent, current_name, None)
    return ".".join(names)
