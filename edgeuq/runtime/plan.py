"""One way of scoring: options that are checked against the bundle once, for any number of rows."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from edgeuq.backports import cached_property
from edgeuq.bundle import Bundle, Head
from edgeuq.errors import BadRowsError, OptionError, warn
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.tabular.shapes import unseen_categories
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.encoded import EncodedRows, OnRows, draw
from edgeuq.runtime.engine import Engine, Method
from edgeuq.runtime.fitted_parts import refuse_deep_measure
from edgeuq.runtime.one_row import OneRow, shortest_way
from edgeuq.runtime.rules import ResultRules
from edgeuq.runtime.thresholds import make_deferral, refuse_training_rows, with_widths
from edgeuq.spelling import option
from edgeuq.tasks import OUTPUT_KINDS
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.exits import DISSENT, EXIT
from edgeuq.uncertainty.novelty import EVEN_MIX
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling
from edgeuq.uncertainty.scores import Scores
from edgeuq.uncertainty.summary import Draws

_SAMPLE_VALUES = 2**21  # held at once, however large K and the number of classes are


@dataclass(frozen=True, kw_only=True, eq=False)
class ScorePlan(ResultRules):
    """All that scoring reads. `pack` writes the same plan as a graph."""

    engine: Engine
    method: Method
    table: NumberReader | None  # whose rows must go through `Modality.rows` before they come here

    def score(self, inputs: Any, on_progress: OnRows = None) -> Scores:
        scores = self.one_row(inputs) if self.one_row and type(inputs) is np.ndarray else None
        return self.summarise(self.draw(inputs, on_progress)) if scores is None else scores

    @cached_property
    def one_row(self) -> OneRow | None:
        # A copy, since a reference cycle would keep the engine's sessions open.
        rules = ResultRules(**{each.name: getattr(self, each.name) for each in fields(ResultRules)})
        return shortest_way(rules, self.engine, self.method)

    def draw(self, inputs: Any, on_progress: OnRows = None) -> Draws:
        if self.table is None or isinstance(inputs, EncodedRows):
            return draw(self.engine, inputs, (self.method,), self.views, on_progress)[0]
        unseen = unseen_categories(inputs, self.table)
        if unseen and not self.shows_unseen:
            remedy = ", or run `edgeuq fit novelty` or set a limit, which then mark it as novel."
            raise BadRowsError({at: why + remedy for at, why in unseen.items()})
        (draws,) = draw(self.engine, inputs, (self.method,), self.views, on_progress)
        draws.unseen = tuple(unseen)
        return draws

    @property
    def shows_unseen(self) -> bool:
        """Whether a result can tell a row with an unknown category from an ordinary one."""
        return bool(self.novelty or self.deferral)


def make_plan(engine: Engine, options: ScoreOptions) -> ScorePlan:
    method = engine.method(options.sampling)
    rules = make_rules(engine.bundle, method.sampling, options)
    if rules.novelty and rules.novelty.ranges:
        fitted_parts.check_statistics(engine.bundle, rules.novelty, engine.prepare.statistics.width)
    return ScorePlan(
        **vars(rules), engine=engine, method=method, table=engine.bundle.manifest.table
    )


def make_rules(bundle: Bundle, sampling: Sampling, options: ScoreOptions) -> ResultRules:
    """`sampling` is that of the options, for a method that the bundle has."""
    manifest, name = bundle.manifest, sampling.method
    head = manifest.heads[name]
    if sampling.early_exit:  # an exit's logits have no scale of their own, and so no energy
        head = replace(head, output=replace(head.output, normalised=True))
    manifest.task.check_scoring(options)
    if options.max_width is not None and not manifest.task.why_not_defer:
        raise OptionError(
            f"This model {manifest.task.does}, so it has no interval whose width could be "
            f"limited. Use {option('--max-error')}."
        )
    fit = None if options.raw else _find_calibration(bundle, sampling, options.decides)
    calibrator = fit.calibrator if fit and fit.calibrator.size else None
    if sampling.early_exit:
        refuse_deep_measure(bundle, "novelty" if options.max_novelty else options.measure)
    novelty = fitted_parts.read_novelty(bundle, sampling.early_exit)
    novelty_file = fitted_parts.novelty_file(bundle, sampling.early_exit)
    knows_novelty = fit is not None and fit.novelty_file == novelty_file
    own_measures = head.measures(calibrator is not None)
    measures = (*own_measures, *(novelty.measures(name) if novelty else ()))
    if manifest.targets and options.measure == "hybrid":
        raise OptionError("hybrid needs one `std` a row, and each target has its own. Use novelty.")
    measure = _choose_measure(name, manifest.heads, options.measure, measures)
    cover = manifest.task.cover(fit, options, manifest.labels) if fit else None
    deferral = make_deferral(bundle, sampling, options, fit, novelty, measure, knows_novelty)
    if fit and cover and cover.widest is not None:
        deferral = with_widths(deferral, cover, fit, knows_novelty)
    # By the model's own names, which are those of the results.
    misses = {manifest.labels[n]: m for n, m in (deferral.miss_limits if deferral else {}).items()}
    named = replace(options, sampling=sampling, max_miss=misses)
    return ResultRules(
        bundle=bundle,
        options=options,
        sampling=sampling,
        head=head,
        kind=(kind := OUTPUT_KINDS[head.output.kind]),
        kind_of_one_row=kind.for_one_row(head.output, head.sampler != "none"),
        labels=np.array(manifest.labels, dtype=np.str_),
        calibrated=fit is not None,
        calibrator=calibrator,
        raw_information=fit is not None and fit.raw_information,
        keeps_prediction=fit is not None and fit.keeps_prediction,
        novelty=novelty,
        novelty_file=novelty_file,
        novelty_share=fit.novelty_share if fit and knows_novelty else EVEN_MIX,
        views=(*(novelty.reads if novelty else ()), *(EXIT, DISSENT) * sampling.early_exit),
        exit_scales=fit.exit_scales if fit else None,
        measures=measures,
        measure=measure,
        cover=cover,
        deferral=deferral,
        stamp={"version": bundle.version, "policy": named.as_text(SAMPLERS[head.sampler].random)},
    )


def rows_at_once(*plans: ScorePlan) -> int:
    """How many rows' samples may be held together."""
    values = sum(each.method.draws * each.method.head.output.width for each in plans)
    return max(1, _SAMPLE_VALUES // values)


def _find_calibration(
    bundle: Bundle, sampling: Sampling, required: tuple[str, ...]
) -> Calibration | None:
    """`required` holds the flags that cannot do without one."""
    fit = fitted_parts.read_calibration(bundle, sampling)
    if fit and required:
        refuse_training_rows(bundle, sampling, fit, required[0])
    if not (fit or required) and (nearest := fitted_parts.nearest_calibrated(bundle, sampling)):
        return fitted_parts.read_calibration(bundle, nearest)
    if fit is None and (required or fitted_parts.parts_of(bundle, fitted_parts.CALIBRATION)):
        lack = f"{bundle.name} is not calibrated for these sampling options"
        remedy = f"Calibrate it with: {fitted_parts.calibrate_command(bundle, sampling)}"
        if required:
            need = " and ".join(map(option, required)) + (" need" if required[1:] else " needs")
            raise OptionError(f"{lack}, which {need}. {remedy}")
        warn(f"{lack}, so the results are raw. {remedy}")
    return fit


def _choose_measure(
    method: str, heads: dict[str, Head], measure: str | None, supported: tuple[str, ...]
) -> str | None:
    """The field that fills `uncertainty`; None where the method has no measure at all."""
    if measure is None:
        return supported[0] if supported else None
    field = measure.replace("-", "_")
    if field in supported:
        return field
    others = [name for name, head in heads.items() if field in head.measures()]
    choices = ", ".join(name.replace("_", "-") for name in supported) or "none"
    remedy = f" For {measure}, add {option('--method', others[0])}." if others else ""
    if field in heads[method].measures(calibrated=True):
        remedy = " It comes with a calibration, from: edgeuq calibrate DATA"
    if field == "novelty" or (field == "hybrid" and heads[method].measures()):
        remedy = " Add it with: edgeuq fit novelty TRAIN"
    raise OptionError(f"The method {method} has no measure {measure!r}. It has: {choices}.{remedy}")
