"""Lifting what an older format stored into the newest, as plain data, when it is read.

No other module knows that older formats exist. A field that a format lacks takes its default,
so a step is needed only where that is not enough. Each step describes files that users have:
add steps, and never change what one reads.
"""

import ast
import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from edgeuq.version import FORMAT_VERSION

Stored = dict[str, Any]  # a JSON object, a part's arrays by name, or a pickled object's attributes


def lift(what: str, version: int, stored: Stored, **known: Any) -> Stored:
    """`what` is a document's format or a part's kind. It changes `stored`, or raises ValueError."""
    try:
        for older in range(version, FORMAT_VERSION):
            if step := _STEPS.get((what, older)):
                step(stored, **known)
    except (LookupError, TypeError, AttributeError, SyntaxError) as error:
        raise ValueError(f"it is not laid out as format {version} is") from error
    return stored


def lift_encoded_rows(stored: Stored) -> Stored:
    """Before format 3, their pickles stated no version."""
    version = stored.get("format_version", 2)
    return lift("encoded rows", version, stored) | {"format_version": max(version, FORMAT_VERSION)}


def _state_each_parts_format(manifest: Stored) -> None:
    """A part's file is named by its content, so it keeps its format when the manifest moves on."""
    for part in manifest.get("parts", ()):
        part.setdefault("format_version", 1)


def _count_held_out_rows(novelty: Stored) -> None:
    """Of n rows, the farthest has the rank n / (n + 1). The table's last 21 knots lie beyond it."""
    farthest = min(novelty["ranks"][1, :-21].max(initial=0), 1 - 1e-9)
    novelty.setdefault("held_out_rows", round(farthest / (1 - farthest)))


def _plan_with_tuning_rows(calibration: Stored) -> None:
    """Its first rows tuned the calibrator and planned the tests, and only the rest were tested."""
    calibration["planning_rows"] = len(calibration["mistakes"]) - len(calibration["truth"])


def _give_deferral_to_its_measure(results: Stored) -> None:
    """Only the default measure was judged, at the limit that was asked for."""
    limit = dict.fromkeys(("value", "low", "high"), results["settings"]["max_error"])
    for method in (method for run in results["runs"] for method in run["methods"]):
        quality = method.get("calibrated") or {}
        figures = quality.get("metrics", {})
        for measure in list(quality.get("measures", {}).values())[:1]:
            if "accepted" in figures and "max_error" not in measure["metrics"]:
                own = {n: figures[n] for n in ("accepted", "accepted_error") if n in figures}
                measure["metrics"] |= {"max_error": limit, **own}


def _read_settings_from_their_repr(rows: Stored) -> None:
    """The model was `WEIGHTS Settings(name=value, ...)`, and then a dict of any later settings."""

    def plain(node: ast.expr) -> Any:
        if isinstance(node, ast.Call):
            return {each.arg: plain(each.value) for each in node.keywords}
        return ast.literal_eval(node)

    rows["weights_id"], _, text = rows.pop("model").partition(" ")
    later_at = text.rindex("{") if text.endswith("}") else len(text)
    settings = plain(ast.parse(text[:later_at], mode="eval").body)
    rows["settings"] = settings | ast.literal_eval(text[later_at:] or "{}")


def _replace_hash_of_wording(state: Stored, identity: Stored) -> None:
    """The identity was a hash of the alarms' words, which can be checked but not read.

    So the identity of the monitor that opens the state is put into those words, and takes the
    place of the hash if they agree.
    """
    fits = tuple(identity[name] for name in ("calibration_file", "novelty_file", "raw", "measure"))
    words = [(what, list(_words(what, events))) for what, events in identity["events"].items()]
    stored, state["identity"] = state["identity"], None
    for watched in (words, [each for each in words if each[0] != "novelty"]):  # it might not be
        if stored == hashlib.sha256(ascii((fits, watched)).encode()).hexdigest()[:16]:
            events = {what: identity["events"][what] for what, _ in watched}
            state["identity"] = identity | {"events": events}


def _words(what: str, events: list[Any]) -> Iterator[tuple[str, str, str]]:
    limits = {
        "max-error": ("errors", "were wrong"),
        "max-miss": ("misses", "were missed"),
        "max-novelty": ("novelty", "were deferred as novel"),
    }
    for side, label, level, expected in events:
        share = f"{expected:.0%}" if expected >= 0.1 or not expected else f"{100 * expected:.2g}%"
        against = f"against {share} of the calibration rows"
        if what in limits:
            on, happened = limits[what]
            yield f"The limit on {on} is exceeded", happened, f"where it allows {share}"
        elif what == "coverage":
            allows = f"where a coverage of {level} allows {share}"
            yield "The promise of coverage is broken", "were not covered", allows
        elif level is None:
            name = "no label" if label is None else repr(label)
            moved, given = ("more common", "given") if side > 0 else ("rarer", "not given")
            yield f"The prediction {name} became {moved}", f"were {given} {name}", against
        else:
            gaps = (abs(level - other[2]) for other in events if other[2] != level)
            nearest = min(gaps, default=0) or abs(level)
            decimals = max(0, 1 - math.floor(math.log10(min(nearest, abs(level)) or 1)))
            rises, shown = (side < 0, 1 - level) if what == "confidence" else (side > 0, level)
            moved, beyond = ("rose", "above") if rises else ("fell", "under")
            had = f"had a {what} {beyond} {shown:,.{min(decimals, 12)}f}"
            yield f"The {what} {moved}", had, against


def _lift_state(state: Stored, identity: Stored) -> None:
    """It was of one stream, whose rows all counted fully."""
    _replace_hash_of_wording(state, identity)
    tracks = {what: track | {"hits": None} for what, track in state.pop("tracks").items()}
    likeness = {"strides": [1, 1], "is_settled": True}
    state["machines"] = {"": {"tracks": tracks, "likeness": likeness}}


# By what is stored, and the version that the step lifts it from.
_STEPS: dict[tuple[str, int], Callable[..., None]] = {
    ("novelty", 1): _count_held_out_rows,
    ("edgeuq-results", 1): _give_deferral_to_its_measure,
    ("calibration", 2): _plan_with_tuning_rows,
    ("edgeuq-bundle", 2): _state_each_parts_format,
    ("edgeuq-monitor-state", 2): _lift_state,
    ("encoded rows", 2): _read_settings_from_their_repr,
}
