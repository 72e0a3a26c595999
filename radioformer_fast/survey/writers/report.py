"""The text report on a coverage map."""

from collections.abc import Iterator, Mapping

from radioformer_fast.survey.coverage import BestServerCoverage, CellCoverage, CoverageData
from radioformer_fast.survey.cross_validation import CrossValidationResult
from radioformer_fast.survey.filtering import format_dropped_counts
from radioformer_fast.survey.readers.footprints import Footprints


def escape_unprintable(text: str) -> str:
    """Escapes control characters, which a terminal would interpret and XML forbids."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def format_report(coverage: CoverageData, threshold: float) -> str:
    """threshold: the signal in dBm at or above which a pixel counts as covered."""
    grid = coverage.grid
    height, width = grid.shape
    lines = [
        coverage.title,
        f"Map: {width} × {height} pixels of {grid.pixel_size:g} m, in {grid.projection.crs}",
        _format_footprints(coverage.footprints),
    ]
    if isinstance(coverage, BestServerCoverage):
        lines += _generate_best_server_lines(coverage, threshold)
    else:
        assert isinstance(coverage, CellCoverage)
        lines += _generate_cell_lines(coverage, threshold)
    return "\n".join(map(escape_unprintable, lines))


def _generate_best_server_lines(coverage: BestServerCoverage, threshold: float) -> Iterator[str]:
    yield _format_dropped_rows(coverage.dropped_counts)
    yield _format_fraction_above(coverage, threshold)
    outdoor_servers = coverage.server[~coverage.footprints.building_mask]
    for server_number, cell in enumerate(coverage.list_cells(), 1):
        fraction = (outdoor_servers == server_number).mean()
        yield ""
        yield f"Server {server_number}: {cell.title}, the best on {fraction:.0%} of the open ground"
        yield from _generate_cell_lines(cell, threshold)


def _generate_cell_lines(cell: CellCoverage, threshold: float) -> Iterator[str]:
    provenance = cell.provenance
    bin_count = len(provenance.bins.signal_dbm)
    bin_size_m = provenance.bins.bin_size * cell.grid.pixel_size
    yield f"Readings used: {provenance.row_count:,}, merged into {bin_count:,} spots of {bin_size_m:.3g} m"
    if provenance.censored_count:
        yield f"Of those, {provenance.censored_count:,} count as below the floor of {provenance.floor_dbm:g} dBm"
    yield _format_dropped_rows(provenance.dropped_counts)
    if provenance.receiver_offsets:
        offsets = ", ".join(f"{name} {offset:+.1f} dB" for name, offset in provenance.receiver_offsets.items())
        yield f"Receiver offsets: {offsets}"
    lat, lon = cell.transmitter
    yield f"Transmitter: {lat:.6f}, {lon:.6f} ({'given' if provenance.is_transmitter_known else 'estimated'})"
    yield _format_fraction_above(cell, threshold)
    yield _format_cross_validation(cell.cross_validate())


def _format_footprints(footprints: Footprints) -> str:
    if footprints.building_count == 0:
        return "Footprints: none, so they cover 0% of the area"
    return (
        f"Footprints: {footprints.building_count:,} buildings on {footprints.building_mask.mean():.0%} of the area; "
        f"their outline covers {footprints.hull_fraction:.0%} of it"
    )


def _format_dropped_rows(dropped_counts: Mapping[str, int]) -> str:
    line = f"Rows dropped: {sum(dropped_counts.values()):,}"
    return f"{line} ({format_dropped_counts(dropped_counts)})" if dropped_counts else line


def _format_fraction_above(coverage: CoverageData, threshold: float) -> str:
    return f"At or above {threshold:g} dBm: {coverage.compute_fraction_above(threshold):.0%} of the open ground"


def _format_cross_validation(result: CrossValidationResult | None) -> str:
    if result is None:
        return "Cross-validated RMSE: too few spots to compare with kriging"
    return (
        f"Cross-validated RMSE in spatial blocks: {result.rmse:.1f} dB, against kriging's {result.kriging_rmse:.1f} "
        f"dB; the 90% interval held {result.interval_coverage:.0%}"
    )
