"""The metrics of the RadioFormer paper (Fang et al.), as printed. Each triple is RMSE, SSIM and PSNR."""

from typing import NamedTuple

from radioformer_fast.training.evaluation.predictors import PredictorInfo


class Metrics(NamedTuple):
    rmse: float
    ssim: float
    psnr: float


type MetricValues = tuple[float, float, float]
type Ablation = tuple[str, str, str | int]  # model name, option name and option value

DEFAULT_SAMPLER = "random"
DEFAULT_POINT_COUNT = 9
# Models that the paper does not have, and the published model that each is compared with.
COMPARISON_MODELS = {"guided": "paper"}

# Table I, from 9 points, in the order of PUBLISHED_SAMPLERS
PUBLISHED_SAMPLERS = ("random", "constrained", "uniform")
METRICS_BY_SAMPLER = {
    "paper": ((0.0338, 0.9366, 29.4259), (0.0416, 0.9318, 27.6411), (0.0319, 0.9378, 29.9218)),
    "unet": ((0.0736, 0.8892, 22.6635), (0.1076, 0.8555, 19.3658), (0.0817, 0.8846, 21.7506)),
    "cbam": ((0.0523, 0.9192, 25.6307), (0.0762, 0.8838, 24.6198), (0.049, 0.8957, 26.5789)),
    "swin-unet": ((0.051, 0.8927, 25.8593), (0.0663, 0.8926, 23.5734), (0.0469, 0.9001, 26.5812)),
    "radiounet": ((0.0421, 0.9306, 27.5225), (0.052, 0.9135, 25.6975), (0.0388, 0.9229, 28.2204)),
    "pixel-transformer": ((0.082, 0.852, 21.0175), (0.1032, 0.7954, 20.6081), (0.0849, 0.836, 21.4245)),
}

# Table II, on IRT4: zero-shot and fine-tuned after training on DPM, then the same after training on DPM and IRT2
TRANSFER_METRICS = {
    "paper": (
        (0.0562, 0.8888, 25.0145),
        (0.0423, 0.9073, 26.1823),
        (0.0491, 0.9021, 25.1235),
        (0.0399, 0.9023, 26.3265),
    ),
    "swin-unet": (
        (0.0638, 0.8611, 23.9014),
        (0.0536, 0.8877, 25.4134),
        (0.0632, 0.86, 23.9857),
        (0.0559, 0.8789, 25.0531),
    ),
    "unet": ((0.0926, 0.8435, 20.6638), (0.0669, 0.8768, 23.4905), (0.073, 0.8558, 22.7323), (0.0798, 0.8425, 21.9626)),
    "cbam": ((0.062, 0.8739, 24.1524), (0.051, 0.9035, 25.8499), (0.0582, 0.8796, 24.7014), (0.0696, 0.8643, 23.1513)),
    "pixel-transformer": (
        (0.102, 0.752, 19.6785),
        (0.0991, 0.7482, 20.3321),
        (0.9723, 0.792, 20.6835),
        (0.97, 0.7967, 21.0035),
    ),
}

# Table III, trained with 9 points, in the order of PUBLISHED_POINT_COUNTS
PUBLISHED_POINT_COUNTS = (5, 25, 50, 75, 100, 250, 500, 1000)
METRICS_BY_POINT_COUNT = {
    "paper": (
        *((0.0442, 0.93, 27.123), (0.029, 0.939, 30.7665), (0.0283, 0.9384, 30.9743), (0.0281, 0.938, 31.0196)),
        *((0.0281, 0.9376, 31.0173), (0.0282, 0.9371, 30.9939), (0.0283, 0.937, 30.9628), (0.0284, 0.9371, 30.9326)),
    ),
    "swin-unet": (
        *((0.0624, 0.883, 24.0935), (0.0389, 0.9033, 28.2035), (0.0349, 0.9161, 29.1418), (0.0355, 0.9164, 28.8013)),
        *((0.0352, 0.9261, 29.6839), (0.0364, 0.9196, 29.7957), (0.0367, 0.9026, 29.1388), (0.0422, 0.8574, 27.4986)),
    ),
    "unet": (
        *((0.0861, 0.8777, 21.2998), (0.0488, 0.9173, 26.2279), (0.0383, 0.9191, 28.3287), (0.035, 0.9318, 29.1119)),
        *((0.0366, 0.9223, 29.479), (0.0358, 0.9287, 29.955), (0.0358, 0.9168, 28.6944), (0.0488, 0.8583, 26.2389)),
    ),
    "cbam": (
        *((0.0624, 0.8808, 24.1004), (0.0391, 0.9026, 28.1501), (0.0357, 0.9141, 28.9382), (0.0357, 0.9122, 28.9491)),
        *((0.0359, 0.9203, 28.9059), (0.0347, 0.9244, 29.1725), (0.0375, 0.9105, 28.5307), (0.0516, 0.8715, 25.7505)),
    ),
    "radiounet": (
        *((0.0534, 0.9122, 25.4649), (0.0334, 0.9261, 29.5384), (0.0315, 0.9263, 30.0369), (0.0315, 0.9349, 30.0366)),
        *((0.032, 0.9331, 29.8974), (0.0363, 0.9274, 28.7946), (0.0434, 0.8944, 27.2468), (0.0578, 0.8204, 24.7624)),
    ),
    "pixel-transformer": (
        *((0.103, 0.8532, 19.747), (0.0821, 0.8679, 21.7171), (0.0785, 0.8696, 22.0987), (0.0732, 0.8872, 22.7568)),
        *((0.0758, 0.8719, 22.406), (0.0739, 0.8716, 22.6309), (0.0731, 0.8721, 22.7231), (0.0735, 0.8715, 22.6766)),
    ),
}

# Table IV: GFLOPs, millions of parameters, seconds
MODEL_COSTS = {
    "unet": (5.11, 0.22, 0.091),
    "cbam": (5.16, 0.23, 0.151),
    "swin-unet": (8.08, 27.2, 0.065),
    "pixel-transformer": (460, 23.64, 29.75),
    "paper": (3.28, 10.7, 0.031),
}

# Tables V to VII. In the row for concatenation the paper swaps SSIM and PSNR, which is undone here. Its RMSE of 0.8211
# and 0.5321, like 0.9723 and 0.9700 in Table II, do not agree with the PSNR beside them, and are left as printed.
ABLATION_METRICS: dict[Ablation, MetricValues] = {
    ("paper", "fusion", "channel"): (0.0501, 0.8691, 25.9154),
    ("paper", "fusion", "concat"): (0.0643, 0.8381, 23.9207),
    ("paper", "combine", "concat"): (0.0548, 0.8532, 25.3835),
    ("paper", "positions", "learnable"): (0.0548, 0.8532, 25.3835),
    ("paper", "positions", "none"): (0.0663, 0.8223, 24.6187),
    ("paper", "width", 96): (0.0415, 0.9108, 27.6342),
    ("paper", "width", 384): (0.0421, 0.9037, 27.5191),
    ("paper", "width", 576): (0.0451, 0.9107, 26.9236),
    ("paper", "width", 768): (0.1001, 0.8838, 19.992),
    ("paper", "width", 1024): (0.1009, 0.8698, 19.9277),
    ("paper", "reverse", True): (0.0388, 0.9203, 28.2388),
    ("unet", "reverse", False): (0.8211, 0.8732, 22.0076),
    ("cbam", "reverse", False): (0.0545, 0.9101, 25.0641),
    ("swin-unet", "reverse", False): (0.5321, 0.8878, 24.3967),
}


def get_published_metrics(predictor: PredictorInfo, subset: str, sampler: str, point_count: int) -> Metrics | None:
    """Returns the paper's metrics for the same model, subset, sampler and point count, or None if it has none."""
    values = _find_metric_values(predictor, subset, sampler, point_count)
    return Metrics(*values) if values else None


def _find_metric_values(predictor: PredictorInfo, subset: str, sampler: str, point_count: int) -> MetricValues | None:
    model_name = COMPARISON_MODELS.get(predictor.model_name, predictor.model_name)
    has_default_points = sampler == DEFAULT_SAMPLER and point_count == DEFAULT_POINT_COUNT

    options = [(model_name, name, value) for name, value in predictor.model_options.items()]
    ablations = [option for option in options if option in ABLATION_METRICS]
    if ablations:
        is_published = len(ablations) == 1 and has_default_points and subset == "DPM"
        return ABLATION_METRICS[ablations[0]] if is_published else None

    if subset == "IRT4" and has_default_points and model_name in TRANSFER_METRICS:
        is_fine_tuned = "IRT4" in predictor.training_subsets
        is_trained_on_irt2 = "IRT2" in predictor.training_subsets
        return TRANSFER_METRICS[model_name][2 * is_trained_on_irt2 + is_fine_tuned]

    if subset != "DPM" or model_name not in METRICS_BY_SAMPLER:
        return None
    if point_count == DEFAULT_POINT_COUNT:
        return METRICS_BY_SAMPLER[model_name][PUBLISHED_SAMPLERS.index(sampler)]
    if sampler == DEFAULT_SAMPLER and point_count in PUBLISHED_POINT_COUNTS:
        return METRICS_BY_POINT_COUNT[model_name][PUBLISHED_POINT_COUNTS.index(point_count)]
    return None
