"""The `simulate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from radioformer_fast.data import formats
from radioformer_fast.data.units import REFERENCE_FREQUENCY
from radioformer_fast.inference import simulation
from radioformer_fast.utils.atomic_io import validate_output_paths

from .options import WALL_OFFSET_HELP, parse_numbers


def run_simulate(
    buildings: Annotated[Path, Argument(help="PNG or .npy; non-zero = building.")],
    transmitter: Annotated[str, Option(metavar="ROW,COL", help="In pixels.")],
    output: Annotated[Path, Option("--output", "-o", help=".npy (fp32), or .png (gray × 255).")],
    pixel_size: Annotated[float, Option(help="In meters.")] = 1.0,
    frequency: Annotated[float, Option(help="In Hz.")] = REFERENCE_FREQUENCY,
    building_height: Annotated[float, Option(help="In meters.")] = 25.0,
    antenna_height: Annotated[float, Option(help="In meters.")] = 1.5,
    wall_offset: Annotated[bool, Option(help=WALL_OFFSET_HELP)] = True,
) -> None:
    """Simulate the radio map of a known transmitter, in gray."""
    validate_output_paths([output], [buildings])
    formats.validate_map_path(output, "gray")
    gray = simulation.simulate(
        formats.load_buildings(buildings),
        parse_numbers(transmitter, "--transmitter", "ROW,COL"),
        pixel_size=pixel_size,
        frequency=frequency,
        building_height=building_height,
        antenna_height=antenna_height,
        wall_offset=wall_offset,
    )
    formats.save_map(output, gray)
    print(f"Wrote {output}")
