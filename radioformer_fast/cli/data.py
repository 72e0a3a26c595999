"""The `data` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from radioformer_fast.utils.atomic_io import validate_output_paths


def run_data(
    output: Annotated[Path, Option("--output", "-o", help="The HDF5 set to write. An unfinished one is resumed.")],
    source: Annotated[Path | None, Argument(help="A RadioMapSeer directory or zip file.")] = None,
    subset: Annotated[str, Option(help="DPM, IRT2, IRT4, carsDPM, carsIRT2 or carsIRT4.")] = "DPM",
    split: Annotated[str, Option(help="The train, validation and test split: paper or radiounet.")] = "paper",
    simulate: Annotated[
        bool, Option(help="Simulate the maps, on the source's building maps or on synthetic ones.")
    ] = False,
    cities: Annotated[int, Option(help="The number of cities to simulate.")] = 701,
    transmitters: Annotated[int, Option(help="The number of transmitters to simulate in each city.")] = 80,
    seed: Annotated[int, Option(min=0, max=1_000_000, help="The seed of the simulation.")] = 0,
) -> None:
    """Convert RadioMapSeer to an HDF5 set, or simulate one."""
    from radioformer_fast.training.data import conversion, hdf5_dataset

    validate_output_paths([output], [source] if source else [])
    if simulate:
        spec = conversion.build_simulated_spec(source, subset, cities, transmitters, seed)
    elif source:
        spec = conversion.build_converted_spec(source, subset)
    else:
        raise ValueError("give a RadioMapSeer directory or zip file, or --simulate")
    hdf5_dataset.write_dataset(output, spec, split)
    dataset = hdf5_dataset.Hdf5Dataset(output)
    split_sizes = [f"{len(dataset.get_split_indices(name)):,} {name}" for name in hdf5_dataset.SPLIT_NAMES]
    print(f"Wrote {output} of {dataset.origin}: {', '.join(split_sizes)}")
