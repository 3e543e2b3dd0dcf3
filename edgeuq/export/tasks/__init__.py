"""How an export works out what each task's outputs mean."""

from dataclasses import replace

from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.export.tasks import classification, multi_label, regression
from edgeuq.export.tasks.plan import ONE_ANSWER_ONLY, OutputEvidence, OutputExport, OutputPlan
from edgeuq.spelling import option
from edgeuq.tasks import per_task

OUTPUT_EXPORTS = per_task(
    classification=classification.EXPORT,
    multi_label=multi_label.EXPORT,
    regression=regression.EXPORT,
)


def export_of_kind(kind: str) -> OutputExport:
    """Refuses a kind that no task knows. A task checks the forms that end in `...` itself."""
    exports = list(reversed(OUTPUT_EXPORTS.values()))
    name, _, form = kind.partition(":")
    for export in exports:
        if (forms := export.kinds.get(name)) is not None:
            if not form or form in forms or any(each.endswith("...") for each in forms):
                return export
            known = ", ".join(f"{name}:{each}" for each in forms) or name
            break
    else:
        known = ", ".join(name for export in exports for name in export.kinds)
    raise OptionError(f"Unknown {option('--output-kind')} {kind!r}. Use one of: {known}.")


def plan_output(given: OutputEvidence) -> OutputPlan:
    if "tokens" in given.shapes.axes(given.graph.outputs[0]):
        raise EdgeuqError(f"The model scores each token, as in token tagging. {ONE_ANSWER_ONLY}")
    if given.kind is not None:
        export = export_of_kind(given.kind)
    else:
        export = next(each for each in OUTPUT_EXPORTS.values() if each.claims(given))
    plan = export.plan(given)
    if given.labels is not None or not plan.labels:
        return plan
    return replace(plan, assumed=(*plan.assumed, *given.own_labels(len(plan.labels)).assumed))
