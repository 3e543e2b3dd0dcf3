"""Making each variant's bundle, in a folder that outlasts an interruption."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.atomic import sole_writer
from edgeuq.bundle import Bundle, Manifest, Policy, Precision, open_bundle
from edgeuq.bundle.parts import store_parts
from edgeuq.errors import OptionError, RowError, holding_warnings
from edgeuq.export import export
from edgeuq.export.pipeline import no_dropout_note
from edgeuq.fit import fit_exits, fit_head, fit_novelty
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.fitted_parts import HEAD, training_part
from edgeuq.runtime.inputs import GivenRows, ShowStep, file_of, read_given, read_truth
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.rows import row_hashes

_MOST_FITTED_ROWS = 5000  # of texts or files; more add minutes, and little else
_MOST_HELD_OUT_ROWS = 2000


@dataclass(frozen=True)
class Recipe:
    """What is done to the source. The default is the original model."""

    precision: Precision = "fp32"
    shrink: float | None = None
    agreement: float | None = None  # of its exits
    head: str | None = None  # a method that is fitted

    @property
    def name(self) -> str:
        words = [self.precision, *([f"shrunk {self.shrink:g} times"] if self.shrink else [])]
        return ", ".join([*words, *(["early exit"] if self.agreement else [])])


def recipe_of(manifest: Manifest) -> Recipe:
    """The one by which a bundle with a policy was made."""
    policy, exits = manifest.policy or Policy(), manifest.early_exit
    fitted = {part.fitted_to.get("method") for part in manifest.parts if part.kind == HEAD}
    return Recipe(
        manifest.precision,
        manifest.checks.get("shrink_asked"),
        exits.agreement if exits and policy.early_exit else None,
        policy.method if policy.method in fitted else None,
    )


class Workshop:
    """The original is always exported anew. It and the rows tell whether kept work still holds."""

    def __init__(
        self,
        folder: Path,
        source: Any,
        exporting: Mapping[str, Any],
        train: GivenRows | None,
        labelled: GivenRows,
        reading: ReadOptions,
        show: ShowStep,
    ) -> None:
        self.folder, self._train, self._reading, self._show = folder, train, reading, show
        example = _as_example(labelled if train is None else train, folder)
        self._export = partial(export, source, example=example, reading=reading, **exporting)
        self._notes: dict[Recipe, list[str]] = {}  # each one's warnings
        with holding_warnings() as self._notes[Recipe()]:
            self._export(
                output=folder / "original", force=True, on_progress=partial(self.step, "fp32")
            )
        self.original = open_bundle(folder / "original")
        manifest = self.original.manifest
        self.train = None if train is None else self._read_train(train)
        self._note_training_rows(self.original.folder)
        self.original = open_bundle(self.original.folder)
        manifest = manifest.with_columns(self.train.columns if self.train else ())
        with holding_warnings():  # which `calibrate` gives
            self.unlabelled = read_given(
                labelled, manifest, reading, labelled=False, takes_encoded=False
            )
        self.unlabelled = replace(self.unlabelled, labels=None)
        given = [self.original.version, str(exporting.get("seed"))]
        given += [
            row_hashes(rows.inputs).tobytes().hex()
            for rows in (self.train, self.unlabelled)
            if rows
        ]
        given += self.train.labels or [] if self.train else []
        self._kept = folder / hashlib.sha256(repr(given).encode()).hexdigest()[:16]
        for other in (each for each in folder.glob("[0-9a-f]" * 16) if each != self._kept):
            shutil.rmtree(other)
        self._kept.mkdir(exist_ok=True)

    def _read_train(self, train: GivenRows) -> Rows:
        """Their labels only help, so it is no fault if they are unusable."""
        read = partial(
            read_given, train, self.original.manifest, self._reading, takes_encoded=False
        )
        try:
            with holding_warnings():
                rows = read()
                read_truth(rows, self.original.manifest)
            return rows
        except RowError:
            return replace(read(labelled=False), labels=None)

    def notes_on(self, recipe: Recipe) -> list[str]:
        """The warnings of its making, but for those on a method that the build did not need."""
        steps = (Recipe(), Recipe(recipe.precision, recipe.shrink), recipe)
        return [
            each
            for step in steps
            for each in self._notes.get(step, ())
            if each != no_dropout_note()
        ]

    def step(self, variant: str, step: str, fraction: float | None) -> None:
        self._show(f"{variant}: {step}", fraction)

    def bundle(self, recipe: Recipe) -> Bundle:
        """It raises what its making raised."""
        if recipe == Recipe():
            return self.original
        path = self._kept / hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]
        if not path.exists():  # each step writes a bundle whole or not at all
            with holding_warnings() as notes:
                self._make(recipe, path, partial(self.step, recipe.name))
            path.with_suffix(".notes").write_text(json.dumps(notes))
        with suppress(OSError, ValueError):  # a kill may have come in between
            self._notes[recipe] = json.loads(path.with_suffix(".notes").read_text())
        return open_bundle(path)

    def _make(self, recipe: Recipe, path: Path, show: ShowStep) -> None:
        if self.train is None and (recipe.shrink or recipe.agreement or recipe.head):
            raise OptionError(f"This variant learns from training rows. Add {option('--train')}.")
        if recipe.agreement:
            plain = self.bundle(replace(recipe, agreement=None)).folder
            held_out = _some(self.unlabelled, _MOST_HELD_OUT_ROWS).inputs
            fitting = partial(fit_exits, holdout=held_out, agreement=recipe.agreement)
            self._fit(fitting, plain, path, show)
        elif recipe.head:
            plain = self.bundle(replace(recipe, head=None)).folder
            self._fit(partial(fit_head, recipe.head), plain, path, show)
        else:
            self._export(
                output=path, precision=recipe.precision, shrink=recipe.shrink, on_progress=show
            )
            self._note_training_rows(path)

    def _note_training_rows(self, bundle: Path) -> None:
        """So that every calibration leaves out the labelled rows that are among them."""
        if self.train is not None:
            part = training_part(hashes_of(self.train.inputs), "build")
            store_parts(open_bundle(bundle), [part], None, False, lambda draft: None)

    def with_novelty(self, recipe: Recipe) -> Bundle:
        """In a copy."""
        show = partial(self.step, f"{recipe.name}, novelty")
        with holding_warnings():  # that it has no held-out rows, which the calibration gives it
            self._fit(fit_novelty, self.bundle(recipe).folder, self.folder / "chosen", show)
        return open_bundle(self.folder / "chosen")

    def _fit(self, fit: Callable[..., object], bundle: Path, output: Path, show: ShowStep) -> None:
        if self.train is None:
            raise OptionError(f"It is fitted to training rows. Add {option('--train')}.")
        rows = self._train if self.train.labels or file_of(self._train) else _inputs(self._train)
        if isinstance(self.train.inputs, list) and self.train.moments is None:
            some = _some(self.train, _MOST_FITTED_ROWS)
            is_bare = some.labels is None or self.original.manifest.targets
            rows = some.inputs if is_bare else (some.inputs, some.labels)
        # No promise rests on these fits, so they need not know the groups.
        column = self._reading.group_column
        is_kept = column and file_of(rows) and column in self.train.kept
        reading = replace(
            self._reading, group_column=None, keep=(column,) if column and is_kept else ()
        )
        fit(rows, bundle, output=output, force=True, reading=reading, on_progress=show)


def _some(rows: Rows, count: int) -> Rows:
    return rows.take(np.sort(np.random.default_rng(0).permutation(len(rows))[:count]))


def _inputs(given: GivenRows) -> Any:
    return given[0] if isinstance(given, tuple) else given


def _as_example(given: GivenRows, folder: Path) -> Any:
    """The export takes an array in memory for noise that only shows a shape. These are real."""
    inputs = _inputs(given)
    if (
        not hasattr(inputs, "shape")
        or hasattr(inputs, "columns")
        or np.asarray(inputs).dtype.kind not in "biuf"
    ):
        return inputs
    np.save(path := folder / "example.npy", np.asarray(inputs))
    return path


@contextmanager
def work_folder(output: Path) -> Iterator[Path]:
    """It stays after a failure, if it holds a finished variant."""
    folder = output.resolve().with_name(f".{output.name}.work")
    with sole_writer(folder):
        folder.mkdir(exist_ok=True)
        is_done = False
        try:
            yield folder
            is_done = True
        finally:
            if is_done or not any(folder.glob("*/[!.]*/manifest.json")):
                shutil.rmtree(folder, ignore_errors=True)
