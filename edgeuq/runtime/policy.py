"""The policy: options that a bundle stores, and from which every way of scoring it starts."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from edgeuq.bundle import Bundle, Manifest, Policy
from edgeuq.errors import OptionError, holding_warnings
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.plan import ScorePlan, make_plan, make_rules
from edgeuq.runtime.rules import ResultRules
from edgeuq.spelling import option
from edgeuq.uncertainty.calibration import CalibrationOptions
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling

Asked = Mapping[str, Any]  # the options that were given, by name

_OF_SAMPLING = tuple(each.name for each in fields(Sampling))
_OF_SCORING = tuple(each.name for each in fields(ScoreOptions) if each.name != "sampling")
OPTIONS = (*_OF_SAMPLING, *_OF_SCORING, "policy")
LIMITS = ("max_error", "max_miss", "max_novelty", "max_width", "coverage")
_NEED_CALIBRATION = ("coverage", "keep_top", "max_error", "max_miss", "max_width")


def asked_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of a function's arguments, the options that were given. None leaves one to the policy."""
    return {name: arguments[name] for name in OPTIONS if arguments.get(name) is not None}


def policy_for(manifest: Manifest, asked: Asked) -> Policy | None:
    return manifest.policy if asked.get("policy", True) else None


def settled_options(manifest: Manifest, asked: Asked) -> ScoreOptions:
    stored = dict(vars(policy_for(manifest, asked) or Policy()))
    for name in _NEED_CALIBRATION if asked.get("raw") else ():
        del stored[name]
    settings = stored | dict(asked)
    sampling, scoring = (
        {name: settings[name] for name in names if name in settings}
        for names in (_OF_SAMPLING, _OF_SCORING)
    )
    return ScoreOptions(Sampling(**sampling), **scoring)


def exits_early(manifest: Manifest, asked: Asked) -> bool:
    return bool(asked.get("early_exit", (policy_for(manifest, asked) or Policy()).early_exit))


def plan_for(engine: Engine, asked: Asked) -> ScorePlan:
    with _naming_the_policy(engine.bundle, asked):
        return make_plan(engine, settled_options(engine.bundle.manifest, asked))


def rules_for(bundle: Bundle, asked: Asked) -> ResultRules:
    options = settled_options(bundle.manifest, asked)
    return make_rules(bundle, options.sampling, options)


@contextmanager
def _naming_the_policy(bundle: Bundle, asked: Asked) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        if policy_for(bundle.manifest, asked) is None:
            raise
        raise OptionError(
            f"{error} The options that you did not give are those of the bundle's policy, which "
            f"{option('--no-policy')} drops."
        ) from error


def as_policy(
    options: ScoreOptions, calibration: CalibrationOptions, hop: float | None = None
) -> Policy:
    settings = vars(options.sampling) | vars(options) | calibration._asdict() | {"hop": hop}
    return Policy(**{each.name: _plain(settings[each.name]) for each in fields(Policy)})


def _plain(setting: Any) -> Any:
    """As JSON can hold it, though it was NumPy's or in pairs."""
    if isinstance(setting, tuple):
        return {name: _plain(limit) for name, limit in setting}
    return setting.item() if hasattr(setting, "item") else setting


def check_policy_is_kept(bundle: Bundle, remedy: str = "") -> None:
    """Of a bundle that is about to be stored."""
    try:
        with holding_warnings():
            rules = rules_for(bundle, {})
        if not rules.calibrated:
            raise OptionError("Its calibration would lapse.")
    except OptionError as error:
        remedy = remedy or (
            "To go on, drop the policy with `edgeuq calibrate DATA --no-policy`, and afterwards "
            "calibrate with its limits again."
        )
        raise OptionError(
            f"Nothing was stored, since {bundle.name} could then not keep its policy. {error} "
            f"{remedy}"
        ) from error


def flags_of(rules: ResultRules) -> str:
    """The options as `score` takes them."""
    key = fitted_parts.calibration_key(rules.bundle, rules.sampling)
    words = [fitted_parts.sampling_flags(key)]
    for name, value in vars(rules.options).items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, tuple):
            words += [f"{flag} {shlex.quote(f'{label}={limit}')}" for label, limit in value]
        elif value and name != "sampling":
            words.append(flag if value is True else f"{flag} {value}")
    return " ".join(words)


def needs_novelty(asked: Asked) -> bool:
    return "max_novelty" in asked or asked.get("measure") in ("novelty", "hybrid")
