"""The sentences that the terminal and the page share."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from edgeuq.bench.presentation.action import picks
from edgeuq.bench.presentation.numbers import milliseconds, written
from edgeuq.bench.quality.judgement import judge_of
from edgeuq.bench.results import Choice, Machine, Recommendation, Results, Run
from edgeuq.runtime.fitted_parts import CHANCE_OVERLAP
from edgeuq.spelling import option
from edgeuq.tasks import TASKS

_SHARED_TITLES = {
    "nll": "NLL",
    "error_auroc": "error AUROC",
    "aurc": "AURC",
    "ood_auroc": "OOD AUROC",
    "ood_fpr95": "FPR95",
}
_PURPOSES = {"errors": "Finding errors", "novel_input": "Finding novel input"}


@dataclass(frozen=True)
class Advice:
    purpose: str
    verdict: str
    reason: str
    command: str


def metric_title(metric: str) -> str:
    titles = (_SHARED_TITLES, *(judge_of(task).titles for task in TASKS))
    return next((each[metric] for each in titles if metric in each), metric)


def advise(results: Results, recommendation: Recommendation, path: str | None = None) -> Advice:
    """A recommendation in words. `path` locates the chosen bundle, where the caller knows it."""
    chosen, best = recommendation.chosen, recommendation.best
    metric = metric_title(recommendation.metric)
    figure, best_figure = (written(recommendation.metric, c.figure).value for c in (chosen, best))
    reason = f"{metric} {figure} at {milliseconds(chosen.mean_ms)} ms a row"
    verdict = f"Use {_choice_name(results, chosen)}."
    if recommendation.softmax_is_enough and recommendation.compared > 1:
        name = _choice_name(results, replace(chosen, measure=None))
        verdict = f"{name[0].upper()}{name[1:]} is enough."
    if recommendation.compared == 1:
        reason += ". There was no other choice to compare it with."
    elif figure == best_figure:
        reason += f". None of the {recommendation.compared} choices does better."
    else:
        reason += (
            f". A paired test cannot tell it from the best of {recommendation.compared} choices, "
            f"{best_figure} for {_choice_name(results, best)}."
        )
    words = ["-b", path or chosen.bundle, *chosen.options, "--device", recommendation.device]
    purpose = _PURPOSES.get(recommendation.purpose, recommendation.purpose)
    if recommendation.purpose == "probabilities":
        purpose = judge_of(results.runs[0].task).nll_judges
    return Advice(
        purpose,
        verdict,
        reason,
        f"edgeuq score INPUT {shlex.join(words)}",
    )


def _choice_name(results: Results, choice: Choice) -> str:
    name = f"calibrated {choice.name}" if choice.calibrated else choice.name
    name = f"raw {name}" if "--raw" in choice.options else name
    if choice.measure:
        name += f" with {choice.measure.replace('_', '-')}"
    several = len({run.bundle for run in results.runs}) > 1
    return f"{name} from {choice.bundle}" if several else name


def next_steps(results: Results) -> Iterator[str]:
    """What was not compared, and how to add it."""
    methods = [method for run in results.runs for method in run.methods]
    if not (results.data and results.data.labelled):
        yield "To measure the quality of the predictions, give a data file with labels."
    picked = [each.method.raw for each in picks(results).values() if each.method.calibrated]
    if picked and all(raw and "novelty" in raw.measures for raw in picked):
        yield "To defer unfamiliar rows too, add `--max-novelty 0.99` to `edgeuq score`."
    if results.ood and not any(m.raw and "novelty" in m.raw.measures for m in methods):
        yield "`edgeuq fit novelty` adds a measure that is made for finding novel input."
    elif results.recommendations and not results.ood:
        yield "To compare ways of finding novel input, add `--ood FILE` to `edgeuq bench`."


def remarks(results: Results) -> list[str]:
    """What is worth knowing, but too slight to change how the figures should be read."""
    texts = (
        f"{_seen_text(results, run)}. Files that were drawn apart often share a few."
        for run in results.runs
        if run.rows_seen_in_fitting and results.data and not _overlaps(results, run)
    )
    return list(dict.fromkeys(texts))


def cautions(results: Results) -> list[str]:
    """What changes how the figures should be read."""
    return list(dict.fromkeys(text for run in results.runs for text in _cautions(results, run)))


def _cautions(results: Results, run: Run) -> Iterator[str]:
    if _overlaps(results, run):
        yield (
            f"{_seen_text(results, run)}, so its figures may be too good. Bench on rows that it "
            "has not seen."
        )
    for data, count in ((results.data, run.truncated), (results.ood, run.ood_truncated)):
        if data and count:
            yield (
                f"{count:,} of the {data.rows:,} rows of {data.name} were cut to the length "
                f"limit of {run.bundle}."
            )
    if run.heavy_nodes_on_cpu:
        nodes = ", ".join(f"{count} {name}" for name, count in run.heavy_nodes_on_cpu.items())
        yield (
            f"On {run.device}, heavy nodes of {run.bundle} ran on the CPU ({nodes}), so its "
            f"timings are partly the CPU's. Try another {option('--precision')} at export, or "
            "another device."
        )


def _overlaps(results: Results, run: Run) -> bool:
    """By the share at which `calibrate` warns of rows that a fit saw."""
    return (
        results.data is not None and run.rows_seen_in_fitting > CHANCE_OVERLAP * results.data.rows
    )


def _seen_text(results: Results, run: Run) -> str:
    assert results.data is not None
    count, data = run.rows_seen_in_fitting, results.data
    return (
        f"{count:,} of the {data.rows:,} rows of {data.name} {'was' if count == 1 else 'were'} "
        f"used to calibrate or fit {run.bundle}"
    )


def data_text(results: Results) -> str:
    if results.data is None:
        return "generated inputs"
    labelled = "labelled" if results.data.labelled else "unlabelled"
    text = f"{results.data.name}, {results.data.rows:,} {labelled} rows"
    if results.ood:
        text += f", against {results.ood.rows:,} out-of-distribution rows from {results.ood.name}"
    return text


def machine_text(machine: Machine) -> str:
    cores = f"{machine.cores} {'core' if machine.cores == 1 else 'cores'}"
    memory = [f"{machine.memory_bytes / 2**30:.1f} GiB"] if machine.memory_bytes else []
    return ", ".join([machine.processor, cores, *memory, *machine.gpus, machine.system])


def exit_title(depth: int, full_depth: int) -> str:
    return {0: "the student", full_depth: "the full model"}.get(depth, f"after block {depth}")
