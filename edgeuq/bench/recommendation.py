"""For each purpose, the cheapest choice that a paired test cannot tell from the best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from edgeuq.bench.quality.intervals import Resampled, could_be_best
from edgeuq.bench.results import Choice, Recommendation
from edgeuq.bench.variants import BASELINE

# Finding errors goes by AURC, since AUROC cannot compare models that make different errors.
PURPOSES = {"probabilities": "nll", "errors": "aurc", "novel_input": "ood_auroc"}
_SHORTFALLS = {"ood_auroc"}  # higher is better, so the loss is the distance from 1
# A paired test can detect a steady gain that is far too small to matter: under this share of
# the best loss, it counts as none.
_NEGLIGIBLE_GAIN = 0.01
_SAME_COST = 1.1  # times that are this close differ by no more than two runs of one bundle do


@dataclass(frozen=True)
class Candidate:
    choice: Choice
    device: str
    metric: str
    resampled: Resampled
    encoder: str  # candidates that share it do the same work before their heads
    draws: int

    @property
    def loss(self) -> Resampled:
        if self.metric in _SHORTFALLS:
            return Resampled(1 - self.resampled.value, 1 - self.resampled.replicates)
        return self.resampled


def recommend(candidates: Sequence[Candidate]) -> Iterator[Recommendation]:
    """For each device and purpose. Of candidates that cost the same, the earlier is preferred."""
    for device in dict.fromkeys(candidate.device for candidate in candidates):
        for purpose, metric in PURPOSES.items():
            rivals = [each for each in candidates if (each.device, each.metric) == (device, metric)]
            if not rivals or (metric == "aurc" and not any(each.loss.value for each in rivals)):
                continue  # nothing was measured, or there were no errors to find
            best = min(rivals, key=lambda each: each.loss.value)
            margin = _NEGLIGIBLE_GAIN * abs(best.loss.value)  # a density's NLL may be negative
            kept = could_be_best([each.loss for each in rivals], margin)
            chosen = _cheapest([each for each, keep in zip(rivals, kept, strict=True) if keep])
            yield Recommendation(
                purpose=purpose,
                device=device,
                metric=metric,
                compared=len(rivals),
                chosen=chosen.choice,
                best=best.choice,
                softmax_is_enough=chosen.choice.method == BASELINE
                and chosen.choice.measure in (None, "least_confidence", "std"),
            )


def _cheapest(candidates: Sequence[Candidate]) -> Candidate:
    # More draws from the same encoder never cost less, whatever the clock happened to say.
    leanest = [
        candidate
        for candidate in candidates
        if candidate.draws == min(c.draws for c in candidates if c.encoder == candidate.encoder)
    ]
    limit = _SAME_COST * min(candidate.choice.mean_ms for candidate in leanest)
    cheap = [candidate for candidate in leanest if candidate.choice.mean_ms <= limit]
    return min(cheap, key=lambda candidate: candidate.draws)
