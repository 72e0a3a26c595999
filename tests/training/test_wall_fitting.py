"""Fitting the wall classifiers, on synthetic cities whose gain raster follows a known rule."""

import pytest
import torch

from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.models.wall_classifiers import OrientedWallClassifier, WindowWallClassifier, find_boundary_pixels
from radioformer_fast.training import wall_fitting


class ShiftedCities:
    """Gain pixel (r, c) is free if building pixel (r + 1, c - 1) is. The first of the two maps is 0 everywhere."""

    def read_buildings(self, city):
        return torch.from_numpy(generate_building_map(city))

    def read_gray_maps(self, city, max_map_count):
        free_mask = ~self.read_buildings(city).roll((-1, 1), (0, 1))
        return torch.stack([0.0 * free_mask, 0.5 * free_mask])[:max_map_count]


@pytest.mark.slow
@pytest.mark.parametrize("classifier_class", [WindowWallClassifier, OrientedWallClassifier])
def test_classifier_learns_the_rule(classifier_class):
    dataset = ShiftedCities()
    classifier = wall_fitting.fit_wall_classifier(
        dataset, list(range(3, 11)), classifier_class, step_count=200
    ).requires_grad_(False)
    buildings = dataset.read_buildings(2)[None]
    residuals = classifier(buildings) - (dataset.read_gray_maps(2, 2)[1] > 0).float()
    boundary_mask = find_boundary_pixels(buildings.byte())[1]
    assert residuals[boundary_mask].square().mean() < 0.02  # a constant scores 0.25


def test_seed_alone_determines_the_result():
    rng_state = torch.get_rng_state()

    def fit_input_weight(seed):
        classifier = wall_fitting.fit_wall_classifier(ShiftedCities(), [0], WindowWallClassifier, 2, seed)
        return classifier.input_layer.weight

    expected = fit_input_weight(seed=0)
    assert torch.equal(fit_input_weight(seed=0), expected)
    assert not torch.equal(fit_input_weight(seed=1), expected)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_equal_windows_merge_and_their_weights_add():
    single_table = wall_fitting.collect_windows(ShiftedCities(), [0], WindowWallClassifier)
    doubled_table = wall_fitting.collect_windows(ShiftedCities(), [0, 0], WindowWallClassifier)
    assert torch.equal(doubled_table.windows, single_table.windows)
    torch.testing.assert_close(doubled_table.loss_weights, 2 * single_table.loss_weights, rtol=1e-3, atol=0)


def test_building_pixel_takes_its_free_neighbors_squared_gray_level():
    free_mask, weights = wall_fitting.label_pixels(torch.tensor([[[0.5, 0.0, 0.0]] * 3]))
    assert free_mask[1].tolist() == [1, 0, 0]
    assert weights[1].tolist() == pytest.approx([0.25, 0.25, wall_fitting.MIN_LOSS_WEIGHT])


def test_importance_sampling_is_unbiased():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        table = wall_fitting.WindowTable(
            torch.zeros(3, 144).byte(), torch.tensor([0, 0.5, 1]), torch.tensor([1.0, 2.0, 5.0])
        )
        row_indices, sample_weights = wall_fitting.sample_batches(WindowWallClassifier(), table, batch_count=4)
    actual = torch.bincount(row_indices.flatten(), sample_weights.flatten()) / row_indices.numel()
    torch.testing.assert_close(actual, table.loss_weights / 8, rtol=0.01, atol=0)


def test_cities_without_a_boundary_are_rejected():
    with pytest.raises(ValueError, match="none of the 0 cities"):
        wall_fitting.fit_wall_classifier(ShiftedCities(), [], WindowWallClassifier)
