"""What a call of `calibrate` asks for: the methods, and what becomes of the policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from edgeuq.bundle import Bundle, Manifest, Policy
from edgeuq.errors import OptionError
from edgeuq.runtime.inputs import as_list, with_stored_hop
from edgeuq.runtime.policy import (
    LIMITS,
    Asked,
    as_policy,
    asked_among,
    check_policy_is_kept,
    policy_for,
    rules_for,
    settled_options,
)
from edgeuq.spelling import option
from edgeuq.uncertainty.calibration import CalibrationOptions
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling

_ONLY_FOR_A_POLICY = ("measure", "keep_top", "top_classes")


@dataclass(frozen=True)
class Request:
    methods: Sequence[str]  # none stands for all
    ks: Sequence[int]
    sampling: Sampling
    options: CalibrationOptions
    sets_policy: bool  # or it leaves any that there is
    policy: Policy | None

    def check(self, draft: Bundle) -> None:
        if not self.sets_policy:
            remedy = f"Give other limits, or drop the policy with {option('--no-policy')}."
            check_policy_is_kept(draft, remedy)
            return
        try:
            rules_for(draft, {})
        except OptionError as error:
            raise OptionError(f"Nothing was stored. {error}") from error


def make_request(manifest: Manifest, arguments: Mapping[str, Any]) -> Request:
    asked = asked_among(arguments)
    methods, ks = (as_list(asked.pop(name, ())) for name in ("method", "k"))
    own = {n: arguments[n] for n in CalibrationOptions._fields if arguments.get(n) is not None}
    shaping = [name for name in _ONLY_FOR_A_POLICY if asked.get(name)]
    sets_policy = bool(shaping) or any(name in asked for name in LIMITS)
    drops_policy, earlier = not asked.get("policy", True), policy_for(manifest, asked)
    if earlier and not sets_policy and not _is_among(earlier, manifest, methods, ks, asked):
        asked["policy"], earlier = False, None  # other methods are calibrated beside it
    stored = {name: getattr(earlier or Policy(), name) for name in CalibrationOptions._fields}
    manifest.task.check_calibration(options := CalibrationOptions(**stored | own))
    hop = with_stored_hop(arguments.get("reading"), earlier).hop
    if not sets_policy:
        sampling, policy = (
            settled_options(manifest, asked).sampling,
            earlier and replace(earlier, hop=hop, **own),
        )
        changes = drops_policy or policy != earlier
        return Request(methods, ks or [sampling.k], sampling, options, changes, policy)
    if not (earlier or any(name in asked for name in LIMITS)):
        raise OptionError(
            f"{option('--' + shaping[0].replace('_', '-'))} is stored only as part of a policy. "
            f"Add a limit, such as {option('--max-error', 0.05)}, or give it to `score`."
        )
    if len(methods) > 1 or len(ks) > 1:
        raise OptionError(
            f"A policy is for one method. With a limit, give {option('--method')} and "
            f"{option('--k')} once; calibrate any others without it."
        )
    asked |= {name: given[0] for name, given in (("method", methods), ("k", ks)) if given}
    manifest.task.check_scoring(scoring := settled_options(manifest, asked))
    sampling, policy = scoring.sampling, as_policy(scoring, options, hop)
    return Request(methods, [sampling.k], sampling, options, True, policy)


def _is_among(
    policy: Policy, manifest: Manifest, methods: Sequence[str], ks: Sequence[int], asked: Asked
) -> bool:
    """Whether this call calibrates the policy's own way of sampling."""
    sampler = manifest.heads[policy.method].sampler
    is_random = SAMPLERS[sampler].random
    names = ["early_exit", *["seed"] * is_random, *["dropout_rate"] * (sampler == "dropout")]
    is_alike = all(
        asked.get(name, getattr(policy, name)) == getattr(policy, name) for name in names
    )
    named = [Sampling(name).method for name in methods]
    is_drawn = not ks or policy.k in ks or not is_random
    return is_alike and is_drawn and (not named or policy.method in named)
