"""The `train` command."""

import tomllib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option
from typer.models import OptionInfo

from radioformer_fast.models.serialization import PRETRAINED_WEIGHTS, resolve_weights_path
from radioformer_fast.training.config import JsonObject, TrainConfig, read_config
from radioformer_fast.utils import tensor_file
from radioformer_fast.utils.allocator import keep_freed_memory
from radioformer_fast.utils.device import resolve_device

from .options import Backend, Device, drop_none_values, parse_pairs

DEFAULT_CONFIG = TrainConfig()
ARCHITECTURE_SETTINGS = ("model", "options")  # which default to those of the --start weights


def _build_option(setting_name: str, help_text: str) -> OptionInfo:
    """An option whose help shows the default of `TrainConfig`. Its own default is None, so --config can set it."""
    return Option(help=help_text, show_default=str(getattr(DEFAULT_CONFIG, setting_name)))


def run_train(
    output: Annotated[Path, Option("--output", "-o", help="The run's directory. An existing run in it is resumed.")],
    data: Annotated[
        list[Path] | None, Argument(help="Sets; or a RadioMapSeer directory or zip file, on whose cities to simulate.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of these settings. Options override it.")] = None,
    model: Annotated[str | None, _build_option("model", "paper, guided, a baseline, or module:Class.")] = None,
    option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A model option, such as width=96. Repeatable.")
    ] = None,
    start: Annotated[str | None, Option(help="The weights file or pretrained model to fine-tune.")] = None,
    method: Annotated[
        str | None, _build_option("method", "ours; or paper: AdamW, a cosine schedule and only the MSE.")
    ] = None,
    sampler: Annotated[str | None, _build_option("sampler", "mixed, random, constrained or uniform.")] = None,
    points: Annotated[int | None, _build_option("points", "K, the readings for each map; 0 mixes 1 to 1,000.")] = None,
    steps: Annotated[int | None, _build_option("steps", "The number of optimizer steps.")] = None,
    minutes: Annotated[
        float | None, Option(help="A time budget that replaces --steps. The learning rate follows the elapsed time.")
    ] = None,
    simulated: Annotated[
        float | None, _build_option("simulated", "With sets, the fraction of each batch's cities that is simulated.")
    ] = None,
    views: Annotated[
        int | None, _build_option("views", "The number of city views, or guided's priors, in memory: 1.5 MB each.")
    ] = None,
    cities: Annotated[int | None, _build_option("cities", "The cities in each batch, over all processes.")] = None,
    maps: Annotated[int | None, _build_option("maps", "The maps for each city of a batch.")] = None,
    rate: Annotated[float | None, Option(help="The peak learning rate: 0.002, or 0.001 with --method paper.")] = None,
    precision: Annotated[
        str | None, _build_option("precision", "bf16 (mixed), fp32, or auto: bf16 if the hardware supports it.")
    ] = None,
    seed: Annotated[int | None, _build_option("seed", "The seed of the initial weights and the batches.")] = None,
    every: Annotated[int, Option(min=1, help="The number of steps between checkpoints.")] = 500,
    compile: Annotated[bool, Option(help="Use torch.compile: a minute to start, then faster steps.")] = False,
    device: Device = None,
    backend: Backend = "auto",
) -> None:
    """Train or fine-tune a network, in one process or under torchrun."""
    from radioformer_fast.training import distributed
    from radioformer_fast.training.evaluation.predictors import import_model_module
    from radioformer_fast.training.run import run_training
    from radioformer_fast.training.trainer import Trainer

    keep_freed_memory()
    if steps is not None and minutes:
        raise ValueError(f"give --steps or --minutes, not both: they are {steps} and {minutes:g}")
    settings = read_config(config) if config else {}
    settings |= drop_none_values(
        data=data or None,
        model=model,
        start=start,
        method=method,
        sampler=sampler,
        points=points,
        steps=steps,
        minutes=minutes if steps is None else 0.0,  # --steps also overrides the config file's time budget
        simulated=simulated,
        views=views,
        cities=cities,
        maps=maps,
        rate=rate,
        precision=precision,
        seed=seed,
    )
    data_paths = settings.pop("data", [])
    import_model_module(settings.get("model", ""))  # never a name from the --start weights, which must run no code
    if settings.get("start"):
        settings = _resolve_initial_weights(settings)
    model_options = {name: _parse_option_value(text) for name, text in parse_pairs(option, "--option", "NAME=VALUE")}
    settings["options"] = settings.get("options", {}) | model_options

    with distributed.init_process_group(resolve_device(device, backend)) as local_device:
        trainer = Trainer(TrainConfig(**settings), local_device, backend)
        if compile:
            trainer.compile()
        weights_path = run_training(trainer, data_paths, output, every)
        if weights_path is None:
            raise RuntimeError(f"stopped and saved at step {trainer.step}: run the same command to resume")
        if distributed.is_main_process():
            print(f"Wrote {weights_path}")


def _resolve_initial_weights(settings: JsonObject) -> JsonObject:
    """Returns `settings` with an absolute "start" path, and those weights' ARCHITECTURE_SETTINGS as defaults."""
    start = settings["start"]
    stored_settings = tensor_file.load_tensor_file(resolve_weights_path(start), "weights").metadata.get("recipe", {})
    defaults = {name: stored_settings[name] for name in ARCHITECTURE_SETTINGS if name in stored_settings}
    return defaults | settings | {"start": start if start in PRETRAINED_WEIGHTS else str(Path(start).resolve())}


def _parse_option_value(text: str) -> object:
    """Parses `text` as a TOML value, such as a number or a boolean. Any other `text` is a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
