"""What `export` and `info` print about a bundle."""

import math
import re
from collections.abc import Iterator, Sequence

from edgeuq.bundle import Bundle, Manifest, Site
from edgeuq.bundle.parts import read_part
from edgeuq.cli.terminal import print_table, size_text
from edgeuq.errors import holding_warnings
from edgeuq.runtime.fitted_parts import (
    CALIBRATION,
    EXIT_NOVELTY,
    NOVELTY,
    calibration_key,
    parts_of,
    sampling_flags,
)
from edgeuq.runtime.policy import flags_of, rules_for, settled_options
from edgeuq.runtime.promise import expected_deferral, promise_of
from edgeuq.tasks import per_task
from edgeuq.uncertainty.calibration import Calibration

_FIRST_FIGURES = per_task(classification="accuracy", multi_label="micro-F1", regression="RMSE")


def describe(bundle: Bundle) -> None:
    source = bundle.manifest.source.get("name", "unknown")
    first = [("version", bundle.version), ("source", source), *_calibration(bundle)]
    print_table([*first, *promise_facts(bundle), *_facts(bundle.manifest)], title=bundle.name)
    for encoder in bundle.manifest.encoders[:1]:
        if encoder.sites:
            print()
            print_table(_site_rows(encoder.sites), ("dropout site", "rate", "state"))


def promise_facts(bundle: Bundle) -> Iterator[tuple[str, str]]:
    if bundle.manifest.policy is None:
        yield "promise", "none is stored; `edgeuq calibrate DATA` with a limit stores one"
        return
    with holding_warnings():
        rules = rules_for(bundle, {})
    yield "promise", str(promise_of(rules))
    if rules.deferral:
        yield "expect to defer", f"{expected_deferral(rules):.1%} of such rows"
    hop = bundle.manifest.policy.hop
    yield "policy", flags_of(rules) + (f" --hop {hop:g}" if hop else "")


def _calibration(bundle: Bundle) -> Iterator[tuple[str, str]]:
    """That of the policy, or else the latest."""
    parts = parts_of(bundle, CALIBRATION)
    if bundle.manifest.policy:
        key = calibration_key(bundle, settled_options(bundle.manifest, {}).sampling)
        parts = [part for part in parts if part.fitted_to == key]
    for part in parts[-1:]:
        fit = read_part(bundle, part, Calibration)
        rows = f"{len(fit.mistakes):,} rows"
        rows += (
            " that stand alone"
            if fit.groups is None
            else f" in {len({*fit.groups.tolist()}):,} groups"
        )
        yield "calibrated", f"on {part.made}, with {rows}" if part.made else f"with {rows}"


def _facts(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if "shrink" in manifest.checks:
        yield from _shrinking(manifest)
    yield "input", manifest.modality.describe()
    yield "output", manifest.task.describe(manifest.heads["softmax"].output, manifest.labels)
    for line in manifest.source.get("assumed", "").splitlines():
        yield "assumed", line
    if "members" in manifest.source:
        encoders = len(manifest.encoders)
        yield (
            "members",
            f"{manifest.source['members']}, on {encoders} encoder{'s' * (encoders > 1)}",
        )
    for name, head in manifest.heads.items():
        measures = ", ".join(measure.replace("_", "-") for measure in head.measures())
        yield f"--method {name}", measures or "a prediction alone"
    if plan := manifest.early_exit:
        ways = ["a student"] if plan.student else []
        if blocks := ", ".join(str(each.block) for each in plan.exits if each.block):
            ways.append(f"after block {blocks} of {manifest.full_depth}")
        yield "--early-exit", f"{', and '.join(ways)}; fitted for an agreement of {plan.agreement}"
    for part in manifest.parts:
        if part.kind == CALIBRATION:
            yield "calibrated for", sampling_flags(part.fitted_to)
        elif part.kind == EXIT_NOVELTY:
            yield "novel rows", "take no exit"
        elif part.kind == NOVELTY:
            has_hybrid = any(h.measures() for h in manifest.heads.values()) and not manifest.targets
            yield "fitted measures", "novelty, hybrid" if has_hybrid else "novelty"
    for file in dict.fromkeys(graph.file for graph in manifest.graphs()):
        sizes = [manifest.files[n].size for n in (file, f"{file}.data") if n in manifest.files]
        yield file, size_text(sum(sizes))
    yield "precision", _precision(manifest)
    if "fixed_layers" in manifest.checks:
        yield "fixed scales", _fixed_scales(manifest.checks)
    yield "format", str(manifest.format_version)
    if "parity_error" in manifest.checks:
        yield "parity error", _parity(manifest.checks)
    if rows := manifest.checks.get("compared_rows"):
        equal = rows - manifest.checks.get("rounded_rows", 0)
        yield (
            "its library",
            f"gives the same within 1e-5 on {equal:,.0f} of {rows:,.0f} example rows",
        )
    if rows := manifest.checks.get("raw_rows"):
        yield "preprocessing", f"equal to the source's own on {rows:,.0f} raw inputs"


def _shrinking(manifest: Manifest) -> Iterator[tuple[str, str]]:
    def own(name: str) -> float:
        return manifest.checks.get(f"shrink_{name}", math.nan)

    sizes = (
        size_text(int(manifest.checks.get(f"shrink_{n}_bytes", 0))) for n in ("own", "original")
    )
    speed = f"a smaller model, with {manifest.checks['shrink']:.1f} times less arithmetic a row"
    yield "shrunk to", f"{speed}; {' against '.join(sizes)} in fp32"
    yield "left alone", manifest.source.get("left_alone", "")
    found = f"{own('agreement'):.1%} same labels"
    if math.isnan(own("agreement")):
        found = f"values move by {own('change'):.2g} of their spread"
    if not math.isnan(own("own_figure")):
        title = _FIRST_FIGURES[manifest.task.name]
        found += f"; {title} {own('own_figure'):.4g} against {own('original_figure'):.4g}"
    yield "and the original", f"on {own('rows'):,.0f} example rows that took no part: {found}"


def _precision(manifest: Manifest) -> str:
    checks = manifest.checks
    names = ("rows", "real", "mean_change", "max_change")
    if not all(f"precision_{name}" in checks for name in names):
        return manifest.precision
    rows = (
        f"{checks['precision_rows']:,.0f} {'example' if checks['precision_real'] else 'generated'}"
    )
    what, same = "value (as a share of its spread)", ""
    if "precision_agreement" in checks:
        what, same = "probability", f"{checks['precision_agreement']:.2%} same labels, "
    return (
        f"{manifest.precision}; against fp32 on {rows} rows: {same}change in {what} "
        f"{checks['precision_mean_change']:.2g} on average, "
        f"{checks['precision_max_change']:.2g} at most"
    )


def _fixed_scales(checks: dict[str, float]) -> str:
    layers, rows = checks["fixed_layers"], checks.get("scale_rows", 0)
    text = f"in {layers:.0f} layer{'s' * (layers > 1)}, set on {rows:.0f} other example rows"
    if fallen := checks.get("fallen_back_layers"):
        text += f"; not in {fallen:.0f} where they cost too much agreement"
    return text


def _parity(checks: dict[str, float]) -> str:
    text = f"{checks['parity_error']:.1e} with dropout off"
    if "mask_parity_error" in checks:
        text += f", {checks['mask_parity_error']:.1e} with given masks"
    return text


def _site_rows(sites: Sequence[Site]) -> list[tuple[str, str, str]]:
    """Sites that differ only in their block's number share a row."""
    groups: dict[tuple[str, float, str | None], list[str]] = {}
    for site in sites:
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", site.name, count=1)
        groups.setdefault((pattern, site.rate, site.frozen), []).append(site.name)
    return [
        (
            names[0] if len(names) == 1 else f"{pattern} ({len(names)} sites)",
            f"{rate:g}",
            f"frozen: {frozen}" if frozen else "sampled",
        )
        for (pattern, rate, frozen), names in groups.items()
    ]
