"""Kills, full disks and other processes, at each call that a writer or a reader makes."""

import dataclasses
import errno
import itertools
import json
import os
import shutil
import signal
from functools import partial

import pytest

from edgeuq import EdgeuqError, atomic
from edgeuq.bundle import Part, content_name, open_bundle, seal, staged_bundle, update_bundle
from tests.file_calls import NEEDING_SPACE, READING, before_call


def refit(bundle, content=b"new", **where):
    """What `calibrate` and `fit` do: put a new part in the place of the old one."""
    part = Part(kind="note", file=content_name("note", content, ".bin"), fitted_to={})
    change = partial(dataclasses.replace, parts=(part,))
    update_bundle(bundle, {part.file: content}, change, **where)


def export_again(folder, original, **changes):
    """What `export --force` does. The files keep their sizes, as those of a retrained model do."""
    with staged_bundle(folder, force=True) as staging:
        for name in original.manifest.files:
            shutil.copyfile(original.folder / name, staging / name)
        if not changes:
            (staging / "head.onnx").write_bytes(original.read("head.onnx")[::-1])
        seal(staging, dataclasses.replace(original.manifest, **changes))


WRITERS = {
    "export": export_again,
    "update": lambda folder, original: refit(open_bundle(folder)),
    "copy": lambda folder, original: refit(original, output=folder, force=True),
}


@pytest.fixture
def original(mlp_bundle, copy_of):
    folder = copy_of(mlp_bundle)
    refit(open_bundle(folder), b"old")
    return open_bundle(folder)


@pytest.fixture
def fresh(original, tmp_path):
    """Makes the old bundle again, alone in a folder."""

    def make():
        shutil.rmtree(tmp_path / "work", ignore_errors=True)
        return shutil.copytree(original.folder, tmp_path / "work" / "m.edgeuq")

    return make


def whole(folder):
    bundle = open_bundle(folder)
    bundle.verify()
    return bundle.manifest


def litter(folder):
    names = {path.name for path in (*folder.parent.iterdir(), *folder.iterdir())}
    return names - {folder.name, "manifest.json", *whole(folder).files}


def killed(write, number):
    """Whether a process that writes gets as far as that call, where SIGKILL ends it."""
    if not (child := os.fork()):
        try:
            with before_call(number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                write()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_kill_leaves_the_old_bundle_or_the_new(writer, original, fresh):
    write = partial(WRITERS[writer], folder := fresh(), original)
    write()
    new, found = whole(folder), []
    while fresh() and killed(write, len(found)):
        found.append([original.manifest, new].index(whole(folder)))
        refit(open_bundle(folder), b"later")
        assert not litter(folder)
    assert found == sorted(found) and set(found) == {0, 1}


@pytest.mark.parametrize("writer", ["export", "update"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_the_old_bundle_or_the_new(error, writer, original, fresh):
    def fail():
        raise error

    write = partial(WRITERS[writer], folder := fresh(), original)
    write()
    new, stops = whole(folder), 0
    for number in itertools.count():
        fresh()
        try:
            with before_call(number, fail, NEEDING_SPACE) as seen:
                write()
        except (EdgeuqError, KeyboardInterrupt) as stop:
            stops += 1
            assert stop is error or "No space left" in str(stop)
            assert whole(folder) in (original.manifest, new) and not litter(folder)
            assert stop is error or whole(folder) == original.manifest
        else:
            assert whole(folder) == new and not litter(folder)
        if len(seen) <= number:
            break
    assert stops > 5


def test_a_killed_first_export_leaves_nothing_in_the_way(original, fresh):
    write, found = partial(export_again, folder := fresh(), original), set()
    for number in itertools.count():
        shutil.rmtree(folder)
        if not killed(write, number):
            break
        found.add(folder.exists() and bool(whole(folder)))
        write()
        assert not litter(folder)
    assert found == {False, True}


def test_without_an_exchange_the_next_writer_puts_the_old_bundle_back(original, fresh, monkeypatch):
    monkeypatch.setattr(atomic, "_exchanged_in_one_step", lambda new, old: False)
    write, gaps = partial(export_again, folder := fresh(), original), 0
    for number in itertools.count():
        if not killed(write, number):
            break
        if not folder.exists():
            gaps += 1
            with pytest.raises(EdgeuqError, match=r"Rename .*\.previous"):
                open_bundle(folder)
        with pytest.raises(EdgeuqError, match="force=True"), staged_bundle(folder):
            pass
        assert not litter(folder)
        fresh()
    assert gaps == 1


@pytest.mark.parametrize("writer", ["export", "update"])
def test_a_reader_opens_the_old_bundle_or_the_new(writer, original, fresh):
    write, found = partial(WRITERS[writer], folder := fresh(), original), set()
    for number in itertools.count():
        fresh()
        with before_call(number, write, READING) as seen:
            opened = open_bundle(folder)
        if len(seen) <= number:
            break
        try:
            opened.verify()
        except EdgeuqError as error:
            assert opened.manifest == original.manifest and "Load it again" in str(error)
        found.add(opened.manifest == original.manifest)
    assert False in found


def test_a_copy_never_mixes_two_bundles(original, fresh, tmp_path):
    folder, copy, refused = fresh(), tmp_path / "copy.edgeuq", 0
    for number in itertools.count():
        opened = open_bundle(fresh())
        try:
            with before_call(number, partial(export_again, folder, original), {"open"}) as seen:
                refit(opened, output=copy, force=True)
        except EdgeuqError as error:
            assert "Load it again" in str(error)
            refused += 1
        else:
            assert whole(copy).files["head.onnx"] == original.manifest.files["head.onnx"]
        if len(seen) <= number:
            break
    assert refused


@pytest.mark.parametrize("changed", ["weights", "labels", "scaling"])
def test_a_fit_is_not_stored_in_a_bundle_exported_meanwhile(changed, original, fresh):
    scaled = dataclasses.replace(original.manifest.preprocess, mean=(1.0,) * 4, std=(2.0,) * 4)
    changes = {"labels": {"labels": ("c", "b", "a")}, "scaling": {"preprocess": scaled}}
    opened = open_bundle(folder := fresh())
    export_again(folder, original, **changes.get(changed, {}))
    exported = whole(folder)
    with pytest.raises(EdgeuqError, match="replaced meanwhile"):
        refit(opened)
    assert whole(folder) == exported and not litter(folder)


def test_clearing_up_spares_other_writers_and_the_users_files(original, fresh):
    folder = fresh()
    (folder / "rows-202401011200.npz").write_text("mine")
    with staged_bundle(folder.with_name("m.edgeuq.v2")) as staging:
        (staging / "work").write_text("in progress")
        with pytest.raises(ZeroDivisionError), staged_bundle(folder, force=True):
            raise ZeroDivisionError
        refit(open_bundle(folder))
        assert (staging / "work").exists()
    assert (folder / "rows-202401011200.npz").exists()


def test_a_manifest_that_could_not_be_read_back_is_not_written(original):
    with pytest.raises(EdgeuqError, match="not written"):
        update_bundle(original, {}, partial(dataclasses.replace, precision="int4"))
    assert json.loads((original.folder / "manifest.json").read_text())["precision"] == "fp32"
