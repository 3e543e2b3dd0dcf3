"""A loaded predictor keeps its answers, whatever happens to its folder."""

import gc
import itertools
import json
import os
import pickle
import select
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import edgeuq
from edgeuq import BundleError, EdgeuqWarning
from edgeuq.bench import bench, device_run
from edgeuq.bundle import kept_weights, open_bundle, open_snapshot, reader
from edgeuq.calibration import calibrate
from edgeuq.runtime import predictor
from edgeuq.scoring import score
from tests.blobs import leaning_texts
from tests.file_calls import READING, before_call
from tests.stored_bundles import NUMBERS, TEXT, answer, cases, overwrite, retrained, truncate

pytestmark = pytest.mark.filterwarnings("ignore:.*(texts were cut|in that order|results are raw)")

PLAIN = cases(TEXT)[0]
RAW = {"rows": PLAIN["rows"], "score": {"raw": True}}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(kept_weights, "temporary_folder", lambda: folder)
    monkeypatch.setattr(reader, "_PIECE_BYTES", 2**14)
    return folder


def kept(scratch):
    """Each kept file, with all that a new write would change."""
    found = {path: path.stat() for path in scratch.glob("*/*/*.data")}
    return {path: (each.st_ino, each.st_ctime_ns) for path, each in found.items()}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return retrained(tmp_path_factory.mktemp("other") / "text.edgeuq")


def recalibrate(folder):
    calibrate(leaning_texts(100, 7), folder, method="softmax")


def test_the_first_call_after_another_calibration_is_of_the_loaded_version(copy_of):
    model = edgeuq.load(folder := copy_of(TEXT))
    recalibrate(folder)
    np.testing.assert_equal(answer(model, PLAIN), answer(edgeuq.load(TEXT), PLAIN))
    assert model.is_stale() and model.reload() and not model.is_stale()
    moved = model.score(PLAIN["rows"]).confidence
    np.testing.assert_equal(moved, edgeuq.load(folder).score(PLAIN["rows"]).confidence)
    assert np.abs(moved - PLAIN["fields"]["confidence"]).max() > 0.01


@pytest.mark.parametrize("accident", ["overwritten", "truncated", "removed"])
@pytest.mark.parametrize(("bundle", "early_exit"), [(TEXT, False), (TEXT, True), (NUMBERS, False)])
def test_every_method_is_first_used_after_the_accident(
    accident, bundle, early_exit, other, copy_of
):
    model = edgeuq.load(folder := copy_of(bundle), early_exit=early_exit)
    version = model.version
    {"truncated": truncate, "removed": shutil.rmtree}.get(accident, lambda f: overwrite(f, other))(
        folder
    )
    untouched = edgeuq.load(bundle, early_exit=early_exit)
    for case in cases(bundle, early_exit):
        np.testing.assert_equal(answer(model, case), answer(untouched, case))
    if not early_exit:
        encoded = case | {"rows": model.encode(case["rows"])}
        np.testing.assert_equal(answer(model, encoded), answer(untouched, encoded))
    assert model.is_stale() and model.version == version == untouched.version


WRITER = """
import shutil, sys
from pathlib import Path
from edgeuq.calibration import calibrate
from tests.blobs import leaning_texts
from tests.stored_bundles import overwrite, truncate
folder, other = map(Path, sys.argv[1:])
for step in (
    lambda: calibrate(leaning_texts(100, 7), folder, method="softmax"),
    lambda: overwrite(folder, other),
    lambda: truncate(folder),
    lambda: shutil.rmtree(folder),
):
    print(flush=True)
    input()
    step()
"""


def test_a_thousand_calls_while_another_process_calibrates_overwrites_and_removes(other, copy_of):
    model, untouched = edgeuq.load(folder := copy_of(TEXT)), edgeuq.load(TEXT)
    # More kinds of call than a predictor keeps plans for, so that it reads its parts again.
    kinds = [case | {"rows": case["rows"][:2]} for case in cases(TEXT)]
    kinds += [kinds[0] | {"score": {"method": "mc", "k": k, "raw": True}} for k in (2, 4)]
    first = [answer(untouched, case) for case in kinds]
    turns = itertools.cycle([turn for turn in zip(kinds, first, strict=True) for _ in range(10)])
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, folder, other],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        bufsize=0,
    ) as writer:
        for _ in range(4):
            assert writer.stdout.readline() == b"\n"
            writer.stdin.write(b"\n")
            for call, (case, expected) in enumerate(turns, 1):
                found = answer(model, case)
                assert all(np.array_equal(found[name], expected[name]) for name in expected)
                if call >= 250 and select.select([writer.stdout], [], [], 0.01)[0]:
                    break
    assert writer.returncode == 0 and not folder.exists()


def test_a_link_that_is_pointed_elsewhere_counts_only_from_reload(other, copy_of, tmp_path):
    untouched = edgeuq.load(TEXT)
    (current := tmp_path / "current").symlink_to(copy_of(TEXT))
    model = edgeuq.load(current)
    assert not model.is_stale() and not model.reload()
    current.unlink()
    current.symlink_to(other)
    for case in cases(TEXT):
        np.testing.assert_equal(answer(model, case), answer(untouched, case))
    assert model.is_stale() and model.reload()
    assert model.version == edgeuq.load(other).version != untouched.version
    np.testing.assert_equal(answer(model, RAW), answer(edgeuq.load(other), RAW))


def test_only_another_content_makes_it_stale(other, copy_of):
    model = edgeuq.load(folder := copy_of(TEXT))
    overwrite(folder, TEXT)
    (folder / "notes.txt").write_text("mine")
    assert not model.is_stale()
    weights, before = folder / "encoder.onnx.data", (folder / "encoder.onnx.data").stat()
    shutil.copyfile(other / weights.name, weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model.is_stale()


@pytest.mark.parametrize("copied", ["encoder.onnx.data", "manifest.json", None])
def test_a_reload_that_fails_leaves_it_as_it_was(copied, other, copy_of, monkeypatch):
    monkeypatch.setattr(reader, "_ALWAYS_HASHED_BYTES", 0)
    model = edgeuq.load(folder := copy_of(TEXT))
    before = model.version, answer(model, PLAIN)
    shutil.copyfile(other / copied, folder / copied) if copied else shutil.rmtree(folder)
    with pytest.raises(BundleError, match="checksum" if copied else "does not exist"):
        model.reload()
    np.testing.assert_equal((model.version, answer(model, PLAIN)), before)
    overwrite(folder, other)
    assert model.reload() and model.version != before[0]


@pytest.mark.parametrize("large", [False, True])
def test_new_weights_under_an_old_manifest_do_not_load(large, other, copy_of, monkeypatch):
    folder = copy_of(TEXT)
    if large:
        monkeypatch.setattr(reader, "_ALWAYS_HASHED_BYTES", 0)
        os.utime(folder / "manifest.json", (0, 0))
    shutil.copyfile(other / "encoder.onnx.data", folder / "encoder.onnx.data")
    with pytest.raises(BundleError, match=f"{folder}/encoder.onnx.data does not match"):
        edgeuq.load(folder)


def test_a_load_that_is_overtaken_holds_one_version_whole(other, copy_of):
    folder, versions = copy_of(TEXT), set()
    for number in itertools.count(0, 61):
        overwrite(folder, TEXT)
        with before_call(number, lambda: overwrite(folder, other), READING) as seen:
            held = open_snapshot(folder)
        for name in held.manifest.files:
            held.checked(name)
        versions.add(held.version)
        if len(seen) <= number:
            break
    assert versions == {open_bundle(each).version for each in (TEXT, other)}


def test_calls_during_reloads_get_one_version_or_the_other(other, copy_of):
    model = edgeuq.load(folder := copy_of(TEXT))
    either = {edgeuq.load(each).score("a fine film").confidence[0] for each in (TEXT, other)}
    seen, stop = set(), threading.Event()

    def keep_scoring():
        while not stop.is_set():
            try:
                seen.add(model.score("a fine film").confidence[0])
            except Exception as error:
                seen.add(error)

    (thread := threading.Thread(target=keep_scoring)).start()
    try:
        for version in (other, TEXT) * 2:
            overwrite(folder, version)
            assert model.reload()
    finally:
        stop.set()
        thread.join()
    assert seen and seen <= either


def test_a_pickle_outlives_the_folder(copy_of):
    model = edgeuq.load(folder := copy_of(TEXT))
    expected, early = answer(model, PLAIN), pickle.dumps(model)
    shutil.rmtree(folder)
    np.testing.assert_equal(answer(pickle.loads(early), PLAIN), expected)
    late, version, engine = pickle.dumps(model), model.version, weakref.ref(model._engine)
    del model  # as in a process that never held this version
    assert engine() is None and len(early) < len(late) / 4
    again = pickle.loads(late)
    np.testing.assert_equal(answer(again, PLAIN), expected)
    assert again.version == version and again.is_stale()
    overwrite(folder, TEXT)
    assert not again.is_stale()


def test_score_finishes_its_file_with_the_version_that_it_began(other, copy_of, tmp_path):
    folder, (texts, _) = copy_of(TEXT), leaning_texts(40, 1)
    (rows := tmp_path / "rows.txt").write_text("\n".join(texts))
    score(rows, TEXT, output=tmp_path / "calm.jsonl", coverage=0.9)
    score(
        rows,
        folder,
        output=tmp_path / "out.jsonl",
        coverage=0.9,
        on_progress=lambda *_: overwrite(folder, other),
    )
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "calm.jsonl").read_text()


def test_calibrate_finishes_a_copy_of_the_version_that_it_began(copy_of, tmp_path):
    folder, rows = copy_of(TEXT), leaning_texts(100, 7)
    calibrate(rows, TEXT, method="softmax", output=tmp_path / "calm.edgeuq")
    calibrate(
        rows,
        folder,
        method="softmax",
        output=tmp_path / "out.edgeuq",
        on_progress=lambda step, _: step.startswith("Encoding") and truncate(folder),
    )
    assert not (folder / "manifest.json").read_bytes()
    assert len({open_bundle(tmp_path / f"{name}.edgeuq").version for name in ("calm", "out")}) == 1


def test_the_weights_are_written_once_however_the_bundle_is_loaded_fitted_or_moved(
    copy_of, scratch
):
    expected = answer(edgeuq.load(folder := copy_of(TEXT)), RAW)
    assert len(first := kept(scratch)) == 1
    recalibrate(folder)
    moved = folder.rename(folder.with_name("moved.edgeuq"))
    np.testing.assert_equal(answer(edgeuq.load(moved), RAW), expected)
    program = f"import edgeuq; edgeuq.load({str(moved)!r}).score('a fine film')"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert kept(scratch) == first and next(scratch.iterdir()).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("shows", [True, False])
def test_a_kept_copy_that_was_damaged_is_written_again(shows, scratch, run_cli):
    expected = answer(edgeuq.load(TEXT), RAW)
    (path,) = kept(scratch)
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    if not shows:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert run_cli("info", "--verify", "-b", TEXT).exit_code == 0
    np.testing.assert_equal(answer(edgeuq.load(TEXT), RAW), expected)


def test_a_damaged_bundle_is_never_kept(other, copy_of, scratch, monkeypatch):
    monkeypatch.setattr(reader, "_ALWAYS_HASHED_BYTES", 0)
    shutil.copyfile(other / "encoder.onnx.data", (folder := copy_of(TEXT)) / "encoder.onnx.data")
    os.utime(folder / "manifest.json")
    with pytest.raises(BundleError, match="does not match its checksum"):
        edgeuq.load(folder)
    assert not list(scratch.glob("*/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_is_mapped_from_the_folder_and_all_is_freed(copy_of, scratch):
    gc.disable()
    try:
        model = edgeuq.load(folder := copy_of(TEXT))
        for case in cases(TEXT):
            answer(model, case)
        mapped = Path("/proc/self/maps").read_text()
        assert str(scratch) in mapped and str(folder) not in mapped
        del model
        opened = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
        assert str(scratch) not in Path("/proc/self/maps").read_text() + "".join(opened)
    finally:
        gc.enable()


def test_a_copy_goes_once_its_bundle_has_moved_on_and_nothing_uses_it(other, copy_of, scratch):
    in_use = edgeuq.load(folder := copy_of(TEXT))
    first = kept(scratch)
    (left := next(scratch.iterdir()) / ".0a.00000000.partial").mkdir()
    overwrite(folder, other)
    edgeuq.load(folder)
    both = kept(scratch)
    assert len(both) == 2 and first.items() <= both.items() and not left.exists()
    del in_use
    edgeuq.load(folder)
    assert kept(scratch).keys() == both.keys() - first.keys()


@pytest.mark.parametrize("trouble", ["No space", "No such file", "this user alone", "cleared"])
def test_without_a_kept_copy_it_is_a_snapshot_all_the_same(trouble, copy_of, scratch, monkeypatch):
    import onnxruntime

    expected = [answer(edgeuq.load(TEXT), case) for case in cases(TEXT)]
    shutil.rmtree(root := next(scratch.iterdir()))
    folder = copy_of(TEXT)
    if trouble == "No space":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    elif trouble == "No such file":
        scratch.rmdir()
    elif trouble == "this user alone":
        root.mkdir()
        root.chmod(0o777)
    if trouble == "cleared":
        held = open_snapshot(folder)
        shutil.rmtree(root)
    else:
        with pytest.warns(EdgeuqWarning, match=f"{trouble}.*of memory instead.*TMPDIR"):
            held = open_snapshot(folder)
    truncate(folder)
    monkeypatch.setattr(predictor, "open_snapshot", lambda _: held)
    if hasattr(onnxruntime.SessionOptions, "add_external_initializers_from_files_in_memory"):
        model = edgeuq.load(folder)
        np.testing.assert_equal([answer(model, case) for case in cases(TEXT)], expected)
    else:
        with pytest.raises(BundleError, match="Upgrade onnxruntime, or set TMPDIR"):
            edgeuq.load(folder).score("a fine film")
    assert not kept(scratch)


def test_an_error_names_the_bundles_file_and_not_the_copy(copy_of):
    manifest = open_bundle(folder := copy_of(TEXT)).manifest
    (folder / "tokenizer.json").write_text(json.dumps({}))
    edgeuq.bundle.seal(folder, manifest)
    with pytest.raises(BundleError, match=f"Cannot read {folder}/tokenizer.json"):
        edgeuq.load(folder)


def test_bench_measures_the_version_that_it_began_with(copy_of, hurried, monkeypatch):
    folder, measured = copy_of(NUMBERS), []
    monkeypatch.setattr(
        device_run,
        "measure_footprint",
        lambda job: measured.append(open_bundle(job.bundle).version),
    )
    bench(None, folder, method="softmax", on_progress=lambda *_: truncate(folder))
    assert measured == [open_bundle(NUMBERS).version]
