"""The text results as Markdown: summaries over all the pairs, then each pair in full."""

from collections.abc import Iterator

import numpy as np

_HOLDOUTS = (10, 20, 30, 40)


def tables(pairs: dict[str, dict]) -> str:
    parts = [
        "# Text results",
        "Written by `bench/study/run.py`; [the study](../../../docs/dev/study.md) has the method. "
        "Brackets hold 95% intervals. A pair is *better* or *worse* where its paired interval "
        "leaves out 0.",
        *_summaries(pairs),
        *(part for name, pair in pairs.items() for part in _pair(name, pair)),
    ]
    return "\n\n".join(parts) + "\n"


def _summaries(pairs: dict[str, dict]) -> Iterator[str]:
    yield "## All pairs"
    for step, title in (
        ("test", "Methods, on the test rows"),
        ("all_layers", "MC in all layers, on a sample of the test rows"),
        ("rates", "Dropout rate of Mean MC, on the validation rows"),
    ):
        if rows := _by_row(pairs, step):
            yield f"### {title}"
            yield _table(
                ["", "Accuracy", "ECE", "NLL", "against softmax", "AURC", "against softmax"],
                [_means(name, found) for name, found in rows.items()],
            )
    yield "### Measures, on the validation rows"
    yield _table(
        ["", "AURC less least-confidence's", "Pairs"],
        [
            [name, f"{np.mean([each[0] for each in found]):+.4f}", _verdicts(found)]
            for name, found in _by_row(pairs, "measures").items()
        ],
    )
    yield "### Calibrators, on the validation rows"
    calibrators = _by_row(pairs, "calibrators")
    yield _table(
        ["", *(f"{figure}, {name}" for figure in ("NLL", "ECE") for name in calibrators)],
        [
            [title]
            + [
                f"{np.mean([each[figure] for each in found[at]]):.4f}"
                for figure in ("nll", "ece")
                for found in calibrators.values()
            ]
            for title, at in [
                *((name, slice(at, at + 1)) for at, name in enumerate(pairs)),
                ("mean", slice(None)),
            ]
        ],
    )
    yield "### K, on the validation rows"
    sweeps = _by_row(pairs, "ks")
    figures = {
        "error": "Sampling error",
        "nll": "NLL",
        "error_auroc": "Error AUROC",
        "votes_auroc": "The same by dropout entropy",
    }
    yield "Each cell gives stratified masks, then independent ones."
    yield _table(
        ["K", *figures.values()],
        [
            [k]
            + [
                " / ".join(
                    f"{np.mean([each[k][figure] for each in found]):.4f}"
                    for found in sweeps.values()
                )
                for figure in figures
            ]
            for k in sweeps["stratified"][0]
        ],
    )


def _means(name: str, found: list[dict]) -> list[str]:
    def mean(figure: str) -> str:
        return f"{np.mean([each[figure][0] for each in found]):.4f}"

    nll, aurc = (_verdicts([each["less_softmax"][n] for each in found]) for n in ("nll", "aurc"))
    return [name, mean("accuracy"), mean("ece"), mean("nll"), nll, mean("aurc"), aurc]


def _pair(name: str, pair: dict) -> Iterator[str]:
    yield f"## {name}"
    minutes = pair["training"]["core_seconds"] / 60
    yield f"{pair['rows']['test']:,} test rows. Training took {minutes:.1f} core-minutes."
    latency = pair.get("latency", {})
    yield from _methods(pair["test"], latency.get("row", {}))
    if "all_layers" in pair:
        yield "On a sample of those rows:"
        yield from _methods(pair["all_layers"], latency.get("sample", {}))
    if latency:
        yield _table(
            ["", "One row, ms", "Without the encoder"],
            [[n, _cell(latency["row"][n]), _cell(head)] for n, head in latency["head"].items()],
        )


def _methods(methods: dict[str, dict], latency: dict) -> Iterator[str]:
    figures = {"accuracy": "Accuracy", "macro_f1": "Macro-F1", "ece": "ECE", "nll": "NLL"}
    yield _table(
        ["", *figures.values(), "Error AUROC", "One row, ms"],
        [
            [
                name,
                *(_cell(found.get(each)) for each in (*figures, "error_auroc")),
                _cell(latency.get(name)),
            ]
            for name, found in methods.items()
        ],
    )
    for figure in ("accuracy", "macro_f1"):
        yield _table(
            [f"{figures[figure]}, holding out", *(f"{percent}%" for percent in _HOLDOUTS)],
            [
                [name, *(_cell(found[f"holdout_{figure}_{percent}"]) for percent in _HOLDOUTS)]
                for name, found in methods.items()
            ],
        )


def _by_row(pairs: dict[str, dict], step: str) -> dict[str, list]:
    rows = {}
    for pair in pairs.values():
        for name, found in pair.get(step, {}).items():
            rows.setdefault(name, []).append(found)
    return rows


def _verdicts(differences: list[list[float]]) -> str:
    """For a loss, where lower is better."""
    better = sum(high < 0 for _, _, high in differences)
    worse = sum(low > 0 for _, low, _ in differences)
    return f"{better} better, {worse} worse"


def _cell(estimate: list[float] | None) -> str:
    return "{:.3f} [{:.3f}, {:.3f}]".format(*estimate) if estimate else ""


def _table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
