"""The driver of a Ray job: it reads a bounded way ahead, and takes the results in input order."""

import dataclasses
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from typing import Any

import ray
import ray.data

from edgeuq.errors import DeviceError, EdgeuqError, OptionError, first_line
from edgeuq.runtime.devices.discovery import find_device, known_providers
from edgeuq.runtime.plan import ScorePlan
from edgeuq.runtime.stream import OnProgress, Progress, Scored
from edgeuq.scoring.cluster import remote
from edgeuq.scoring.cluster.connection import connected
from edgeuq.scoring.cluster.parcels import JobParcel, RowParcel, pack_rows
from edgeuq.scoring.job import Job
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.version import VERSION

# Read ahead, per worker. Results wait their turn, so one slow parcel must not idle the others.
_PARCELS_AHEAD = 4
_FILE_BYTES_AHEAD = 2**30

ray.cloudpickle.register_pickle_by_value(remote)


def score_on_ray(
    plan: ScorePlan,
    job: Job,
    chunks: Iterable[Rows],
    address: str | None,
    workers: int | None,
    would_wait: Callable[[], bool],
    on_progress: OnProgress,
) -> Generator[Scored, None, None]:
    """`would_wait` says that the next chunk has yet to arrive, so earlier rows are answered."""
    job, needs = _for_workers(job)
    chunks = iter(chunks)
    first = next(chunks)  # a file that cannot be read needs no cluster
    with connected(address):
        parcel = JobParcel.pack(job, plan.engine.bundle)
        with closing(_Pool(parcel, needs, workers, on_progress)) as pool:
            fault = None
            try:
                for chunk in itertools.chain([first], chunks):
                    for nth, rows in enumerate(pack_rows(plan, chunk, job.skip_bad_rows)):
                        pool.send(rows, begins=None if nth else chunk)
                        while pool.is_full:
                            yield pool.receive()
                    while pool.is_busy and would_wait():
                        yield pool.receive()
            except EdgeuqError as error:
                fault = error  # the rows before an unreadable one are still due
            while pool.is_busy:
                yield pool.receive()
            if fault:
                raise fault


def _for_workers(job: Job) -> tuple[Job, dict[str, int]]:
    """The job as a worker runs it, and what that worker reserves."""
    device = "cpu" if job.loading.device == "auto" else job.loading.device
    kind, numbered, _ = device.lower().partition(":")
    if kind not in known_providers():
        find_device(device)  # to refuse it by name; a known one need work only on the workers
    if numbered:
        raise OptionError(
            f"Ray gives each worker a device of its own. Use {option('--device', kind)}."
        )
    threads = job.loading.threads or 1
    on_gpu = known_providers()[kind].memory == "cuda"
    needs = {"CPU": threads} | ({"GPU": 1} if on_gpu else {})
    return job.on(device, threads), needs


@dataclasses.dataclass(frozen=True)
class _Sent:
    number: int
    kept: dict[str, list[Any]]  # these columns need not travel
    file_bytes: int
    begins: Rows | None  # the chunk whose first rows these are


class _Pool:
    """Ray Data's pool of workers, as a queue: parcels in, and their results out in that order."""

    def __init__(
        self, job: JobParcel, needs: Mapping[str, int], most: int | None, on_progress: OnProgress
    ) -> None:
        self._needs = needs
        self._most = most
        self._workers = self._count_workers()
        self._progress = Progress(on_progress)
        self._sent: deque[_Sent] = deque()
        self._numbers = itertools.count()
        self._answers: Generator[Any, None, None] | None = None
        # It reserves nothing, and is lost only with the driver's own machine.
        node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._beside_driver: dict[str, Any] = {"num_cpus": 0, "label_selector": node}
        self._feed: Any = ray.remote(**self._beside_driver)(remote.ParcelFeed).remote(
            [ray.put(job)]
        )

    @property
    def is_busy(self) -> bool:
        return bool(self._sent)

    @property
    def is_full(self) -> bool:
        return (
            len(self._sent) >= _PARCELS_AHEAD * self._workers
            or sum(sent.file_bytes for sent in self._sent) >= _FILE_BYTES_AHEAD
        )

    def send(self, parcel: RowParcel, begins: Rows | None) -> None:
        chunk, number = parcel.chunk, next(self._numbers)
        rows = Rows(chunk.numbers, chunk.inputs, errors=chunk.errors, moments=chunk.moments)
        bare = RowParcel(rows, parcel.files)
        self._feed.add.remote(number, [ray.put(bare)])
        self._sent.append(_Sent(number, chunk.kept, sum(map(len, parcel.files)), begins))

    def receive(self) -> Scored:
        """After an error there is nothing more to receive."""
        try:
            scored = self._next_answer()
        except EdgeuqError:
            self._sent.clear()
            raise
        sent = self._sent.popleft()
        self._feed.remove.remote(sent.number)
        if sent.begins is not None:
            self._progress.begin(sent.begins)
        self._progress.advance(len(scored.chunk))
        return dataclasses.replace(scored, chunk=dataclasses.replace(scored.chunk, kept=sent.kept))

    def close(self) -> None:
        if self._answers:
            self._answers.close()
        ray.kill(self._feed)

    def _next_answer(self) -> Scored:
        due = self._sent[0].number
        while True:
            self._answers = self._answers or self._run(due)
            try:
                number, answer = next(self._answers)
                break
            except Exception as error:
                self._answers = None
                if remote.room_for_workers(self._needs) >= self._workers:
                    raise _failure(error) from error
                self._workers = self._count_workers()  # go on with the machines that are left
        if number != due:
            raise DeviceError(f"Ray answered parcel {number} in place of {due}. Run the job again.")
        scored: Scored | EdgeuqError | str = pickle.loads(answer)
        if not isinstance(scored, Scored):
            raise DeviceError(scored) if isinstance(scored, str) else scored
        return scored

    def _run(self, first: int) -> Generator[Any, None, None]:
        numbers = remote.ParcelNumbers(self._feed, first, self._needs, self._workers)
        dataset = ray.data.read_datasource(numbers, override_num_blocks=1, **self._beside_driver)
        _configure(dataset.context)
        answers = dataset.map_batches(
            remote.Worker,
            fn_constructor_args=(self._feed, VERSION),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=self._workers),
            num_cpus=self._needs["CPU"],
            num_gpus=self._needs.get("GPU", 0),
        )
        for batch in answers.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            yield from zip(batch["number"].to_pylist(), batch["answer"].to_pylist(), strict=True)

    def _count_workers(self) -> int:
        room = remote.room_for_workers(self._needs)
        if not room:
            needs = " and ".join(f"{amount} {name}" for name, amount in self._needs.items())
            raise DeviceError(
                f"No machine in the Ray cluster has the {needs} that a worker needs. Add one, or "
                f"change {option('--threads')} or {option('--device')}."
            )
        return min(room, self._most or room)


def _configure(context: Any) -> None:
    """This dataset's own copy of the settings."""
    context.execution_options.preserve_order = True
    context.target_max_block_size = 1  # or Ray holds each number back, to fill a block
    context.execution_no_progress_timeout_s = -1  # standard input may rest for any time
    context.enable_progress_bars = False
    context.print_on_execution_start = False


def _failure(error: Exception) -> EdgeuqError:
    cause = getattr(error, "cause", None) or error
    return DeviceError(
        f"The Ray job failed: {first_line(cause)}. Check the cluster with `ray status`, and Ray's "
        "logs under /tmp/ray."
    )
