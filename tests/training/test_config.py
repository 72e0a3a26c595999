"""Validation of the training settings, and their TOML file."""

import pytest

from radioformer_fast.training.config import TrainConfig, read_config, write_config


def test_config_file_round_trips(tmp_path):
    options = {"width": 32, "reverse": True, 'quoted "key"': "back\\slash\x7f", "scale": 1e-5}
    expected = TrainConfig(minutes=1.5, simulated=0.5, start="wéights 📡.safetensors", options=options)
    write_config(tmp_path / "config.toml", expected, [tmp_path / "a set.h5"])
    settings = read_config(tmp_path / "config.toml")
    assert settings.pop("data") == [(tmp_path / "a set.h5").resolve()]
    assert TrainConfig(**settings) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step = 3", "sets 'step'"),
        ("steps =", "is not TOML"),
        ("model = 3", "bad.toml: model must be a string, not 3"),
        ("start = 3", "start must be a string"),
        ("steps = 1.5", "steps must be an integer"),
        ("steps = true", "steps must be an integer"),
        ("rate = 'high'", "rate must be a number"),
        ("method = ['ours']", "method must be a string"),
        ("method = 'adam'", "method must be one of ours, paper"),
        ("options = 3", "options must be a table"),
        ("options.width = [32]", "options.width must be a number, a string or a boolean"),
        ("data = 3", "data must be a string or a list of strings"),
        ("data = ['a.h5', 3]", "data must be a string or a list of strings"),
    ],
)
def test_invalid_config_file_error_names_the_key(run_cli, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    assert message in run_cli("train --config bad.toml -o run", fails=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--minutes 1 --steps 5", "--steps or --minutes, not both"),
        ("--minutes -1", "minutes must be positive"),
        ("--minutes nan", "minutes must be positive"),
        ("--steps 0", "steps must be positive, not 0"),
        ("--maps 25", "maps must be from 1 to 24, not 25"),
        ("--sampler uniform", "points must be a square number"),
        ("--simulated 0.01", "at least one of the 6 cities"),
        ("--simulated 1", "and not all"),
        ("--simulated 0.5 --model guided", "does not apply to model guided"),
        ("--simulated 0.5", "applies to sets only"),
        ("--model unet --option depth=3", "cannot be built"),
    ],
)
def test_invalid_option_error_names_the_setting(run_cli, synthetic_dataset_directory, options, message):
    assert message in run_cli(f"train {synthetic_dataset_directory} -o run {options}", fails=True)
