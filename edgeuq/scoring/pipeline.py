"""From a source of rows to written results."""

import dataclasses
import os
import select
import stat
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from edgeuq.atomic import refuse_to_overwrite
from edgeuq.bundle import BundlePath, open_snapshot
from edgeuq.errors import EdgeuqError, OptionError, warn
from edgeuq.modalities.sources import read_chunks
from edgeuq.runtime.engine import warn_of_truncation
from edgeuq.runtime.events import EventFinder
from edgeuq.runtime.inputs import ShowStep, with_stored_hop
from edgeuq.runtime.loader import LoadOptions
from edgeuq.runtime.plan import ScorePlan
from edgeuq.runtime.policy import asked_among, policy_for
from edgeuq.runtime.stream import Scored, score_chunks
from edgeuq.scoring.cluster.connection import check_address, import_ray
from edgeuq.scoring.job import Job
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.results.log import Log
from edgeuq.tables.results.writer import as_lines, open_results
from edgeuq.uncertainty.options import MissLimits, WidthLimits

READING = "Reading"  # the step that begins once the options have been accepted


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowCounts:
    """How many rows `score` wrote."""

    scored: int  # these have a result
    skipped: int  # these have an `error` in place of a result


def score(
    data: str | os.PathLike[str] | None = None,
    bundle: BundlePath = None,
    *,
    texts: Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    output_format: str | None = None,
    method: str | None = None,
    k: int | None = None,
    seed: int | None = None,
    dropout_rate: float | None = None,
    early_exit: bool | None = None,
    measure: str | None = None,
    raw: bool = False,
    coverage: float | None = None,
    keep_top: bool | None = None,
    max_error: float | None = None,
    max_miss: MissLimits | None = None,
    max_novelty: float | None = None,
    max_width: WidthLimits | None = None,
    policy: bool = True,
    top_classes: int | None = None,
    events: bool = False,
    log: str | os.PathLike[str] | None = None,
    reading: ReadOptions | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    engine: Literal["local", "ray"] = "local",
    address: str | None = None,
    workers: int | None = None,
    on_progress: ShowStep = lambda step, fraction: None,
) -> RowCounts:
    """Score `data`, else `texts`, else standard input, into `output` or standard output.

    `data` is a file or a folder, and is read in pieces, so it may be larger than memory.
    `output_format` is the flag `--format`. The options that choose the method and the decisions
    are those of `Predictor.score`. With `events`, a recording gives its events, not its windows.
    Each result is also appended to any `log`, with an id and the time.

    With `engine="ray"`, up to `workers` processes share the rows: on the cluster at `address`,
    else on the one that this process has joined, else on one that is started here for the call.
    """
    source, target = (None if path is None else Path(path) for path in (data, output))
    reading = reading or ReadOptions()
    if texts and (source or reading.keep):
        raise OptionError(
            f"{option('--text')} stands in for a data file, so it takes neither one nor "
            f"{option('--keep')}."
        )
    _check_engine(engine, address, workers, threads)
    loading = LoadOptions(device, threads, max_batch_tokens)
    job = Job(loading, asked_among(locals()), skip_bad_rows=reading.on_error == "skip")
    opened = open_snapshot(bundle)
    refuse_to_overwrite(target, source, *opened.places)
    # Ray's driver scores nothing. It opens the model so that bad options fail at once.
    here = job if engine == "local" else job.on("cpu", 1)
    plan = here.open(opened)
    reading = with_stored_hop(reading, policy_for(opened.manifest, job.asked))
    is_live = not texts and _is_pipe(source)
    finder = EventFinder(plan, announces=is_live) if events else None

    logging = None
    if log is not None:
        refuse_to_overwrite(Path(log), source, *opened.places)
        if target and target.resolve() == Path(log).resolve():
            raise OptionError(f"{option('--log')} and {option('-o')} need a file each.")
        logging = Log(Path(log))

    chunks: Iterable[Rows]
    if not texts:
        chunks = read_chunks(
            source, plan.engine.modality.reader, reading, several=opened.manifest.listed_labels
        )
    elif opened.manifest.preprocess.kind == "text":
        chunks = [Rows.numbered([texts] if isinstance(texts, str) else list(texts))]
    else:
        raise OptionError(
            f"This model does not take text. Give it a data file, not {option('--text')}."
        )

    def on_rows(rows: int, fraction: float | None) -> None:
        on_progress(f"{rows:,} rows", fraction)

    if engine == "local":
        parts = score_chunks(plan, chunks, job.skip_bad_rows, on_rows)
    else:
        from edgeuq.scoring.cluster.driver import score_on_ray

        would_wait = (lambda: False) if source or texts else _standard_input_is_idle
        parts = score_on_ray(plan, job, chunks, address, workers, would_wait, on_rows)
    parts = _logged(parts, plan, logging) if logging else parts
    parts = _as_events(parts, finder) if finder else parts
    return _write(plan, parts, target, output_format, job.skip_bad_rows, is_live, on_progress)


def _is_pipe(source: Path | None) -> bool:
    """Whether its rows cannot be read again."""
    try:
        mode = (source.stat() if source else os.fstat(sys.stdin.fileno())).st_mode
    except (OSError, ValueError, AttributeError):  # which the reader explains, if it matters
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def _logged(
    parts: Generator[Scored, None, None], plan: ScorePlan, log: Log
) -> Generator[Scored, None, None]:
    how, has_failed = (plan.bundle.manifest.labels, plan.options.top_classes, plan.stamp), False
    with closing(parts):
        for part in parts:
            part = dataclasses.replace(part, chunk=log.stamped(part.chunk))
            try:
                log.append(as_lines(part.chunk, part.fields, *how))
            except EdgeuqError as error:
                if not has_failed:
                    warn(f"The log lacks some results from here on. {error}")
                has_failed = True
            yield part


def _as_events(
    parts: Generator[Scored, None, None], finder: EventFinder
) -> Generator[Scored, None, None]:
    with closing(parts):
        yield from map(finder.add, parts)
    yield finder.finish()


def _check_engine(
    engine: str, address: str | None, workers: int | None, threads: int | None
) -> None:
    if engine not in ("local", "ray"):
        raise OptionError(f"engine must be local or ray, not {engine!r}.")
    if engine == "local" and (address is not None or workers is not None):
        raise OptionError(
            f"{option('--address')} and {option('--workers')} are for Ray. Add "
            f"{option('--engine', 'ray')}."
        )
    for name, count in (("--workers", workers), ("--threads", threads)):
        if count is not None and count < 1:
            raise OptionError(f"{option(name)} must be at least 1, not {count}.")
    if engine == "ray":
        check_address(address)
        import_ray()


def _standard_input_is_idle() -> bool:
    try:
        return not select.select([sys.stdin], [], [], 0)[0]
    except (OSError, ValueError):  # a stream in memory, or a pipe on Windows
        return False


def _write(
    plan: ScorePlan,
    parts: Generator[Scored, None, None],
    output: Path | None,
    output_format: str | None,
    skips: bool,
    is_live: bool,
    on_progress: ShowStep,
) -> RowCounts:
    scored = skipped = truncated = 0
    labels = plan.engine.bundle.manifest.labels
    top = plan.options.top_classes
    writing = open_results(
        output,
        output_format,
        labels,
        skips=skips,
        top_classes=top,
        origin=plan.origin,
        is_live=is_live,
    )
    with writing as results, closing(parts):
        on_progress(READING, None)
        for part in parts:
            if output is None and sys.stdout.isatty():
                on_progress("", None)  # the results take the bar's place
            results.write(part.chunk, part.fields)
            scored += len(part.chunk)
            skipped += len(part.chunk.errors)
            truncated += part.truncated
    warn_of_truncation(plan.engine, truncated, scored)
    return RowCounts(scored=scored, skipped=skipped)
