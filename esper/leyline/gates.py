"""The gates between stages: G1 into TRAINING, G2 BLENDING, G3 HOLDING and G5 FOSSILIZED."""

from esper.leyline.reports import SeedMetrics
from esper.leyline.stages import SeedStage

STRICT_STEPS = 3
STRICT_GRADIENT_RATIO = 0.1


def gate_is_open(
    stage: SeedStage, steps_in_stage: int, alpha_settled: bool, metrics: SeedMetrics, strict: bool
) -> bool:
    """Whether a seed may leave `stage` for the next."""
    waited = steps_in_stage >= STRICT_STEPS
    match stage:
        case SeedStage.GERMINATED:
            return True
        case SeedStage.TRAINING if strict:
            return waited and (metrics.seed_gradient_norm_ratio or 0) >= STRICT_GRADIENT_RATIO
        case SeedStage.TRAINING:
            return steps_in_stage >= 1
        case SeedStage.BLENDING:
            return alpha_settled and (waited or not strict)
        case SeedStage.HOLDING:
            return not strict or (metrics.counterfactual_contribution or 0) > 0
        case _:
            return False
