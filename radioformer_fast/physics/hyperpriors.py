"""Priors of the regression of readings on simulated path loss.

Each `RegressionPrior` is one regime of a mixture. The regimes range from readings that match the simulator exactly,
as in RadioMapSeer, to readings that are only weakly related to it, as in field surveys.
"""

import math
from typing import NamedTuple

INTERCEPT_STD_DB = 20.0  # of an unknown intercept, around the one that the readings suggest
FIXED_STD = 1e-3  # the prior standard deviation of a coefficient that is effectively constant
MAX_EXACT_SLOPE_STD = 0.01
HEAVY_TAIL_DEGREES_OF_FREEDOM = 4  # below this, the fit needs a second pass of reweighted least squares


class Normal(NamedTuple):
    mean: float
    std: float


class RegressionPrior(NamedTuple):
    """A prior on the coefficients of the terms in kernels/ops/posterior.py, and on the readings' noise."""

    probability: float  # relative to the other regimes
    slope: Normal  # the coefficient of the path loss
    shadow: Normal  # 0 keeps the simulated shadow, and a value equal to the slope cancels it
    bearing_std: float  # dB, of both bearing coefficients
    noise_std: float  # dB, in line of sight
    shadow_variance: float  # dB² added at 20 dB of shadow, proportional to the cube of the shadow
    degrees_of_freedom: float  # of the noise's Student's t-distribution
    central_probability: float = 0.0  # the weight of the position prior's central component
    roof_odds: float = 1.0  # the prior probability of a transmitter on a roof pixel, relative to a free pixel
    uses_known_power: bool = False  # such a regime is omitted if the transmit power is unknown

    @property
    def is_exact(self) -> bool:
        """Whether the readings are assumed to match the simulator."""
        return self.slope.std < MAX_EXACT_SLOPE_STD

    def to_kernel_row(self, term_count: int) -> list[float]:
        """Returns the 17 fields of the kernel's struct in posterior.h, for a fit of the first `term_count` terms."""
        intercept_std = FIXED_STD if self.uses_known_power else INTERCEPT_STD_DB
        means = [0, self.slope.mean, self.shadow.mean, 0, 0]
        stds = [intercept_std, self.slope.std, self.shadow.std, self.bearing_std, self.bearing_std]
        log_normalizer = math.log(self.probability)
        if self.uses_known_power:
            pass_count = 0  # the coefficients stay at their means
        else:
            pass_count = 2 if self.degrees_of_freedom < HEAVY_TAIL_DEGREES_OF_FREEDOM else 1
            log_normalizer -= sum(math.log(std) for std in stds[:term_count])
        return [
            *means,
            *(std**-2 for std in stds),
            self.noise_std**2,
            self.shadow_variance,
            self.degrees_of_freedom,
            pass_count,
            self.uses_known_power,
            log_normalizer,
            _compute_student_log_normalizer(self.degrees_of_freedom),
        ]


def _compute_student_log_normalizer(degrees_of_freedom: float) -> float:
    """Returns the log density at 0 of Student's t-distribution."""
    log_gamma_ratio = math.lgamma((degrees_of_freedom + 1) / 2) - math.lgamma(degrees_of_freedom / 2)
    return log_gamma_ratio - math.log(degrees_of_freedom * math.pi) / 2


class AnchorCounts(NamedTuple):
    """How many readings are simulated as sources to locate the transmitter."""

    initial: int
    refined: int  # the total, if the posterior of the initial anchors has not converged


class SampleCounts(NamedTuple):
    """How many transmitter positions are sampled from the posterior and simulated."""

    converged: int
    unconverged: int  # if the position is uncertain
    inexact: int  # if the path-loss model fits poorly


class Hyperpriors(NamedTuple):
    """The regimes, and the number of simulations."""

    simulated: tuple[RegressionPrior, ...]  # regimes with simulated shadows
    line_of_sight: tuple[RegressionPrior, ...]  # for a high mast, a position off the map, or a wrong map
    anchor_counts: AnchorCounts
    sample_counts: SampleCounts
    # The transmitter's typical distance from the readings' centroid, relative to the readings' own spread.
    relative_distance_scale: float = math.inf
    std_scale: float = 1.0  # a factor on the predicted standard deviation


def _build_survey_prior(
    probability: float,
    slope: Normal,
    shadow: Normal,
    *,
    bearing_std: float,
    noise_std: float,
) -> RegressionPrior:
    """Returns a survey's regime with simulated shadows."""
    return RegressionPrior(probability, slope, shadow, bearing_std, noise_std, shadow_variance=2, degrees_of_freedom=8)


def _build_line_of_sight_prior(
    probability: float, slope: Normal, *, bearing_std: float, noise_std: float
) -> RegressionPrior:
    """Returns a regime without shadows, in which the shadow coefficient has no effect."""
    return RegressionPrior(
        probability, slope, Normal(0, 1), bearing_std, noise_std, shadow_variance=0, degrees_of_freedom=8
    )


# RadioMapSeer's dominant-path maps. The noise is the error of reciprocal simulations against them.
EXACT_PRIOR = RegressionPrior(
    probability=4.0,
    slope=Normal(1, FIXED_STD),
    shadow=Normal(0, FIXED_STD),
    bearing_std=FIXED_STD,
    noise_std=0.17,
    shadow_variance=0.9,
    degrees_of_freedom=2,
    central_probability=0.9,
    roof_odds=0.002,
    uses_known_power=True,
)

# For array inputs, which may come from any simulator or from measurements.
DEFAULT_HYPERPRIORS = Hyperpriors(
    simulated=(
        EXACT_PRIOR,
        EXACT_PRIOR._replace(probability=0.6, central_probability=0.6, roof_odds=0.01, uses_known_power=False),
        # probability, slope, shadow, bearing_std, noise_std, shadow_variance, degrees_of_freedom
        RegressionPrior(0.3, Normal(0.95, 0.22), Normal(0, 0.28), 0.01, 0.4, 4, 3, roof_odds=0.01),
        RegressionPrior(0.05, Normal(1, 0.3), Normal(0.15, 0.25), 0.5, 1.8, 5, 4, roof_odds=0.1),
        RegressionPrior(0.05, Normal(1.1, 0.35), Normal(0.6, 0.3), 3, 5, 5, 8),
    ),
    line_of_sight=(
        _build_line_of_sight_prior(0.01, Normal(1.1, 0.3), bearing_std=0.01, noise_std=0.3),
        _build_line_of_sight_prior(0.01, Normal(1.2, 0.4), bearing_std=1, noise_std=1.5),
        _build_line_of_sight_prior(0.03, Normal(1.3, 0.4), bearing_std=4, noise_std=4),
        _build_line_of_sight_prior(0.05, Normal(1.3, 0.4), bearing_std=5, noise_std=7),
        _build_line_of_sight_prior(0.01, Normal(1.0, 0.6), bearing_std=5, noise_std=12),
    ),
    anchor_counts=AnchorCounts(initial=8, refined=16),
    sample_counts=SampleCounts(converged=8, unconverged=16, inexact=32),
)


def build_survey_hyperpriors(
    slope: float = 0.95, shadow: float = 0.4, noise: float = 7.0, relative_distance_scale: float = 0.7
) -> Hyperpriors:
    """Returns the hyperpriors for field surveys, whose readings have several dB of fading.

    slope: the mean coefficient of the path loss.
    shadow: the fraction of a simulated shadow that is expected in the readings.
    noise: the readings' standard deviation in dB.
    relative_distance_scale: as in `Hyperpriors`.
    """
    simulated_slope = Normal(slope, 0.25)
    line_of_sight_slope = Normal(slope + 0.3, 0.25)
    return Hyperpriors(
        simulated=(
            _build_survey_prior(0.1, simulated_slope, Normal(slope - 0.8, 0.2), bearing_std=1.5, noise_std=noise / 2),
            _build_survey_prior(1.0, simulated_slope, Normal(slope - shadow, 0.15), bearing_std=3, noise_std=noise),
        ),
        line_of_sight=(
            _build_line_of_sight_prior(0.02, line_of_sight_slope, bearing_std=1.5, noise_std=noise / 2),
            _build_line_of_sight_prior(0.2, line_of_sight_slope, bearing_std=3, noise_std=noise + 1),
        ),
        anchor_counts=AnchorCounts(initial=32, refined=32),
        sample_counts=SampleCounts(converged=24, unconverged=24, inexact=24),
        relative_distance_scale=relative_distance_scale,
        std_scale=1.08,  # errors on real cells are slightly larger than on the synthetic cells used for calibration
    )
