"""The sweeps of csrc/physics/propagation.h in NumPy, with the same fp32 operations. That file describes the method.

T is the source count and P the positions in a line. A leading dimension of 3 is a predecessor's side: -1, 0 and 1.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float32]
type BoolArray = NDArray[np.bool_]

INFINITE_COST = np.float32(1e30)
BORDER_COST = -1
ORDERED_SWEEP_COUNT = 8
SIDES = np.array([-1, 0, 1], np.float32)[:, None, None]

# The planes of the path state, which is (STATE_PLANE_COUNT, T, H + 2, W + 2). The origin is that of the last segment.
STATE_PLANE_COUNT = 7
BUILDING, COST, LENGTH, EPOCH, ORIGIN_ROW, ORIGIN_COL, ORIGIN_ELEVATION = range(STATE_PLANE_COUNT)

# The parts of a beam, as `BeamPart` in C++.
BEAM_PART_COUNT = 10
ORIGIN_LINE, ORIGIN_POSITION, ORIGIN_HEIGHT, ORIGIN_LENGTH, PENALTY = range(5)
HEADING_AHEAD, HEADING_ACROSS, HEADING_UP, MIN_SLOPE, MAX_SLOPE = range(5, BEAM_PART_COUNT)
HEADING = slice(HEADING_AHEAD, HEADING_UP + 1)
INACTIVE_BEAM = np.where(np.arange(BEAM_PART_COUNT) == PENALTY, INFINITE_COST, np.float32(0))[:, None, None]

# A pixel's six candidates: the beams of its three predecessors, and then the new segments that start at them.
PROPAGATED = slice(0, 3)
SPAWNED = slice(3, 6)


class _PathLossColumns(NamedTuple):
    """The fields of `PathLossParams` in C++, each (T, 1) except `turn_penalty`, which is (4, T, 1)."""

    turn_penalty: FloatArray
    max_turn_sine: FloatArray
    roof_height: FloatArray
    wall_clearance: FloatArray
    beam_margin: FloatArray
    rooftop_turn_factor: FloatArray
    occupancy_threshold: FloatArray
    first_direction: FloatArray
    los_db_per_decade: FloatArray
    nlos_db_per_decade: FloatArray
    pixel_size: FloatArray


def _split_columns(path_loss_params: FloatArray) -> _PathLossColumns:
    columns = path_loss_params.T[..., None]
    return _PathLossColumns(columns[:4], *columns[4:])


def compute_path_loss(
    occupancy: NDArray[np.uint8],
    sources: NDArray[np.integer],
    path_loss_params: FloatArray,
    *,
    extend_into_walls: bool,
    sweep_count: int,
) -> FloatArray:
    """Returns the loss in dB, (T, H, W). occupancy: (H, W). sources: (T, 3). path_loss_params: (T, 14)."""
    params = _split_columns(path_loss_params)
    state = _initialize_state(occupancy, sources, params)
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        for first_direction in np.unique(params.first_direction):
            group_mask = params.first_direction[:, 0] == first_direction
            group_state = state[:, group_mask]
            group_params = _split_columns(path_loss_params[group_mask])
            for sweep_index in range(sweep_count):
                _Sweep(group_state, group_params, sweep_index, int(sweep_index + first_direction) % 4).run()
            state[:, group_mask] = group_state

    if extend_into_walls:
        cost, length = _extend_into_walls(state)
    else:
        cost, length = state[[COST, LENGTH], :, 1:-1, 1:-1]
    db_per_decade = np.where(cost == length, params.los_db_per_decade[..., None], params.nlos_db_per_decade[..., None])
    return db_per_decade * np.log10(np.maximum(cost * params.pixel_size[..., None], 1))


def _initialize_state(
    occupancy: NDArray[np.uint8], sources: NDArray[np.integer], params: _PathLossColumns
) -> FloatArray:
    height, width = occupancy.shape
    state = np.zeros((STATE_PLANE_COUNT, len(sources), height + 2, width + 2), np.float32)
    state[COST] = BORDER_COST
    state[COST, :, 1:-1, 1:-1] = INFINITE_COST
    state[BUILDING, :, 1:-1, 1:-1] = occupancy > params.occupancy_threshold[..., None]
    for source_index, (row, col, is_on_roof) in enumerate(sources):
        pixel = state[:, source_index, row + 1, col + 1]
        pixel[BUILDING] = is_on_roof
        pixel[COST] = 0
        pixel[EPOCH] = 1
        pixel[ORIGIN_ROW] = row
        pixel[ORIGIN_COL] = col
        pixel[ORIGIN_ELEVATION] = is_on_roof * params.roof_height[source_index, 0]
    return state


def _extend_into_walls(state: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Returns the cost and length, (T, H, W), with each building pixel taking those of its cheapest free neighbor."""
    building, cost, length = state[[BUILDING, COST, LENGTH], :, 1:-1, 1:-1]
    _, height, width = cost.shape
    free_cost = np.where((state[BUILDING] == 0) & (state[COST] >= 0), state[COST], INFINITE_COST)
    min_cost = building * INFINITE_COST
    for row_offset, col_offset in np.ndindex(3, 3):
        neighbors = np.s_[:, row_offset : row_offset + height, col_offset : col_offset + width]
        is_better = free_cost[neighbors] < min_cost
        cost = np.where(is_better, free_cost[neighbors], cost)
        length = np.where(is_better, state[LENGTH][neighbors], length)
        min_cost = np.minimum(min_cost, free_cost[neighbors])
    return cost, length


def _get_newest_epoch(sweep_index: int) -> int:
    """Returns the newest update epoch from which a sweep spawns segments."""
    if sweep_index < 0:
        return 0
    return sweep_index // 4 * 4 + 1 if sweep_index < ORDERED_SWEEP_COUNT else sweep_index + 2


def _stack_sides(line: FloatArray) -> FloatArray:
    """(parts, T, P + 2) -> (parts, 3, T, P): the values at each position - 1, position and position + 1."""
    return np.stack([line[..., :-2], line[..., 1:-1], line[..., 2:]], 1)


class _Sweep:
    """One sweep, which updates `state` in place. `direction` is 0 to 3: down, right, up, left."""

    def __init__(self, state: FloatArray, params: _PathLossColumns, sweep_index: int, direction: int) -> None:
        is_horizontal = direction % 2 == 1
        self.state = state.swapaxes(2, 3) if is_horizontal else state  # (planes, T, lines + 2, P + 2)
        self.params = params
        self.sweep_index = sweep_index
        self.step = 1 if direction < 2 else -1
        self.origin_line_plane = ORIGIN_COL if is_horizontal else ORIGIN_ROW
        self.origin_position_plane = ORIGIN_ROW if is_horizontal else ORIGIN_COL
        self.positions = np.arange(self.state.shape[3] - 2, dtype=np.float32)
        self.beams = np.tile(INACTIVE_BEAM, (1, self.state.shape[1], self.state.shape[3]))  # of the previous line

    def run(self) -> None:
        for line in range(self.state.shape[2] - 2)[:: self.step]:
            self._update_line(line)

    def _update_line(self, line: int) -> None:
        pixels = self.state[:, :, line + 1, 1:-1]
        predecessors = _stack_sides(self.state[:, :, line + 1 - self.step])
        is_building = _stack_sides(self.state[BUILDING, None, :, line + 1])[0] > 0
        cost_limit = pixels[COST] * self.params.beam_margin
        # A diagonal step cannot pass between two building pixels.
        is_passable = ~((predecessors[BUILDING, 1] > 0) & is_building & ~is_building[1])

        candidates = np.concatenate([_stack_sides(self.beams), self._spawn_segments(predecessors, line)], 1)
        pixel_height = pixels[BUILDING] * self.params.roof_height
        costs, lengths, is_visible = self._evaluate_candidates(candidates, line, pixel_height, predecessors)
        costs[PROPAGATED] = np.where(is_passable & is_visible, costs[PROPAGATED], INFINITE_COST)
        max_bound = np.minimum(costs[PROPAGATED].min(0), cost_limit)
        costs[SPAWNED] = np.where(is_passable & self._can_spawn(predecessors, max_bound), costs[SPAWNED], INFINITE_COST)

        best_indices = costs.argmin(0)[None]
        min_cost = costs.min(0)
        best = np.take_along_axis(candidates, best_indices[None], 1)[:, 0]
        # A beam that arrives through two predecessors has passed the walls of both.
        is_tied = costs == min_cost
        best[MIN_SLOPE] = np.where(is_tied, candidates[MIN_SLOPE], -1).max(0)
        best[MAX_SLOPE] = np.where(is_tied, candidates[MAX_SLOPE], 1).min(0)
        self._clip_slopes(best, line, is_building)
        self.beams[:, :, 1:-1] = np.where((min_cost <= cost_limit) & (min_cost < INFINITE_COST), best, INACTIVE_BEAM)
        self._commit_best_path(pixels, best, min_cost, np.take_along_axis(lengths, best_indices, 0)[0])

    def _spawn_segments(self, predecessors: FloatArray, line: int) -> FloatArray:
        """Returns the beams that start at the predecessors, (BEAM_PART_COUNT, 3, T, P)."""
        beams = np.empty((BEAM_PART_COUNT, *predecessors.shape[1:]), np.float32)
        beams[ORIGIN_LINE] = line - self.step
        beams[ORIGIN_POSITION] = self.positions + SIDES
        beams[ORIGIN_HEIGHT] = predecessors[BUILDING] * self.params.roof_height
        beams[ORIGIN_LENGTH] = predecessors[LENGTH]
        beams[PENALTY] = predecessors[COST] / np.maximum(predecessors[LENGTH], 1)
        beams[HEADING_AHEAD] = (beams[ORIGIN_LINE] - predecessors[self.origin_line_plane]) * self.step
        beams[HEADING_ACROSS] = beams[ORIGIN_POSITION] - predecessors[self.origin_position_plane]
        beams[HEADING_UP] = beams[ORIGIN_HEIGHT] - predecessors[ORIGIN_ELEVATION]
        beams[HEADING] *= 1 / np.sqrt(np.maximum(np.square(beams[HEADING]).sum(0), 1))
        beams[MIN_SLOPE] = -1
        beams[MAX_SLOPE] = 1
        return beams

    def _evaluate_candidates(
        self, beams: FloatArray, line: int, pixel_height: FloatArray, predecessors: FloatArray
    ) -> tuple[FloatArray, FloatArray, BoolArray]:
        """Returns each candidate's cost and length, (6, T, P), and whether a propagated beam is visible, (3, T, P)."""
        ahead = (line - beams[ORIGIN_LINE]) * self.step
        across = self.positions - beams[ORIGIN_POSITION]
        up = pixel_height - beams[ORIGIN_HEIGHT]
        distance = np.sqrt(ahead * ahead + across * across + up * up)
        cosine = (ahead * beams[HEADING_AHEAD] + across * beams[HEADING_ACROSS] + up * beams[HEADING_UP]) / distance
        sine = np.minimum(np.sqrt(np.maximum(0.5 - 0.5 * cosine, 0)), self.params.max_turn_sine)
        constant, linear, quadratic, cubic = self.params.turn_penalty
        turn_penalty = constant + sine * (linear + sine * (quadratic + sine * cubic))
        is_over_roofs = beams[ORIGIN_HEIGHT] * pixel_height != 0
        rooftop_penalty = 1 + self.params.rooftop_turn_factor * (turn_penalty - 1)
        turn_penalty = np.where(is_over_roofs & (beams[HEADING_UP] == 0), rooftop_penalty, turn_penalty)
        lengths = beams[ORIGIN_LENGTH] + distance
        costs = np.where(beams[ORIGIN_LENGTH] == 0, lengths, lengths * (beams[PENALTY] * turn_penalty))

        is_within_slopes = (across >= beams[MIN_SLOPE] * ahead) & (across <= beams[MAX_SLOPE] * ahead)
        is_on_ray = across[PROPAGATED] * SIDES < 1 - np.abs(SIDES)
        is_unobstructed = (predecessors[BUILDING] == 0) & is_within_slopes[PROPAGATED] & is_on_ray
        is_visible = (beams[PENALTY, PROPAGATED] < INFINITE_COST) & (is_over_roofs[PROPAGATED] | is_unobstructed)
        return costs, lengths, is_visible

    def _can_spawn(self, predecessors: FloatArray, max_bound: FloatArray) -> BoolArray:
        """Returns whether a predecessor changed since the last sweep in this direction, and is cheap enough."""
        epochs = predecessors[EPOCH]
        is_updated = (epochs > _get_newest_epoch(self.sweep_index - 4)) & (
            epochs <= _get_newest_epoch(self.sweep_index)
        )
        return is_updated & (predecessors[COST] * self.params.turn_penalty[0] <= max_bound)

    def _clip_slopes(self, beams: FloatArray, line: int, is_building: BoolArray) -> None:
        """Narrows the slope intervals of `beams` at the adjacent building pixels of the line."""
        scale = 1 / np.maximum((line - beams[ORIGIN_LINE]) * self.step, 1)
        across = self.positions - beams[ORIGIN_POSITION]
        min_slope = np.maximum(beams[MIN_SLOPE], (across - self.params.wall_clearance) * scale)
        max_slope = np.minimum(beams[MAX_SLOPE], (across + self.params.wall_clearance) * scale)
        beams[MIN_SLOPE] = np.where(is_building[0], min_slope, beams[MIN_SLOPE])
        beams[MAX_SLOPE] = np.where(is_building[2], max_slope, beams[MAX_SLOPE])

    def _commit_best_path(self, pixels: FloatArray, beams: FloatArray, cost: FloatArray, length: FloatArray) -> None:
        is_improved = cost < pixels[COST]
        np.copyto(pixels[COST], cost, where=is_improved)
        np.copyto(pixels[LENGTH], length, where=is_improved)
        np.copyto(pixels[EPOCH], self.sweep_index + 2, where=is_improved)
        np.copyto(pixels[self.origin_line_plane], beams[ORIGIN_LINE], where=is_improved)
        np.copyto(pixels[self.origin_position_plane], beams[ORIGIN_POSITION], where=is_improved)
        np.copyto(pixels[ORIGIN_ELEVATION], beams[ORIGIN_HEIGHT], where=is_improved)
