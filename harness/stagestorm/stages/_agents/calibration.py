"""Whether a confidence means what it says."""

from collections.abc import Iterable

from stagestorm.stages._wrapper import require


def calibration_error(answers: Iterable[tuple[float, bool]], *, bins: int = 10) -> float:
    """The expected calibration error of answers, each a confidence and whether it was right.

        calibration_error([(0.9, True), (0.9, False)])  # 0.4: 90% sure, but right half the time

    Answers are grouped into equal ranges of confidence. The result is the gap between a group's
    mean confidence and its share of right answers, averaged by the groups' sizes. Chance alone
    makes it up to about 0.4 × sqrt(groups ÷ answers).
    """
    require(isinstance(bins, int) and bins >= 1, "bins", bins, "a whole number, at least 1")
    gaps, count = [0.0] * bins, 0
    for confidence, right in answers:
        require(0 <= confidence <= 1, "confidence", confidence, "from 0 to 1")
        gaps[min(int(confidence * bins), bins - 1)] += confidence - bool(right)
        count += 1
    if not count:
        raise ValueError("Calibration cannot be measured on no answers.")
    return sum(map(abs, gaps)) / count
