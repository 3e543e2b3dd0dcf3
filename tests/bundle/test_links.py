"""Bundles as caches and volumes keep them, and their permissions after an update."""

import os
import shutil
import stat
import traceback

import numpy as np
import pytest

import edgeuq
from edgeuq import BundleError
from edgeuq.bundle import open_bundle, seal, staged_bundle
from edgeuq.calibration import calibrate
from edgeuq.pack import pack
from tests.blobs import leaning_texts
from tests.stored_bundles import TEXT, answer, as_links, cases

pytestmark = pytest.mark.filterwarnings("ignore:.*texts were cut")

ROWS = leaning_texts(100, 7)


def as_kubernetes_volume(bundle, root):
    shutil.copytree(bundle, (folder := root / "volume") / "..2026_01_01")
    (folder / "..data").symlink_to("..2026_01_01")
    for path in bundle.iterdir():
        (folder / path.name).symlink_to(f"..data/{path.name}")
    return folder


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.mark.parametrize("early_exit", [False, True])
@pytest.mark.parametrize("layout", [as_links, as_kubernetes_volume])
def test_a_folder_of_links_scores_as_the_files_do(layout, early_exit, tmp_path):
    linked, plain = (edgeuq.load(b, early_exit=early_exit) for b in (layout(TEXT, tmp_path), TEXT))
    for case in cases(TEXT, early_exit):
        np.testing.assert_equal(answer(linked, case), answer(plain, case))
    assert linked.version == plain.version and not linked.is_stale()


def test_it_is_verified_and_packed_and_no_result_overwrites_a_blob(run_cli, tmp_path):
    folder = as_links(TEXT, tmp_path)
    assert run_cli("info", "--verify", "-b", folder).exit_code == 0
    assert pack(tmp_path / "m.onnx", folder).calibrated
    done = run_cli("score", "-b", folder, "--text", "fine", "-o", folder / "tokenizer.json")
    assert done.exit_code == 1 and "would destroy an input" in done.stderr


def test_a_link_to_anything_else_is_refused_in_the_same_words(tmp_path):
    link = as_links(TEXT, tmp_path) / "tokenizer.json"
    (tmp_path / "short").write_text("secret")
    (tmp_path / "same-size").write_bytes(b"s" * link.stat().st_size)
    os.mkfifo(tmp_path / "pipe")
    messages = set()
    for name in ("short", "same-size", "pipe", "blobs", "nothing"):
        link.unlink()
        link.symlink_to(tmp_path / name)
        with pytest.raises(BundleError, match="is a link, but not to a file with the") as raised:
            open_bundle(link.parent)
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize("content", ["secret", '{"secret": 1}', '{"format": "secret"}', None])
def test_a_linked_manifest_that_is_none_shows_nothing_of_its_target(content, tmp_path):
    link, target = as_links(TEXT, tmp_path) / "manifest.json", tmp_path / "other"
    os.mkfifo(target) if content is None else target.write_text(content)
    link.unlink()
    link.symlink_to(target)
    with pytest.raises(BundleError, match=r"manifest\.json") as raised:
        open_bundle(link.parent)
    assert "secret" not in "".join(traceback.format_exception(raised.value))


def test_a_blob_that_changes_is_noticed_by_the_next_open(tmp_path):
    open_bundle(folder := as_links(TEXT, tmp_path))
    (blob := (folder / "head.onnx").resolve()).chmod(0o644)
    blob.write_bytes(blob.read_bytes()[::-1])
    with pytest.raises(BundleError, match="is a link"):
        open_bundle(folder)


def test_an_update_replaces_links_and_leaves_the_cache_as_it_was(tmp_path):
    folder = as_links(TEXT, tmp_path)
    blobs = {path: path.read_bytes() for path in (tmp_path / "blobs").iterdir()}
    calibrate(ROWS, folder, method="softmax")
    assert {path: path.read_bytes() for path in (tmp_path / "blobs").iterdir()} == blobs
    (updated := open_bundle(folder)).verify()
    assert updated.version != open_bundle(TEXT).version and modes(folder) == {0o444}
    assert {path.name for path in folder.iterdir()} == {"manifest.json", *updated.manifest.files}


@pytest.mark.parametrize(("mode", "folder_mode"), [(0o600, 0o700), (0o664, 0o775)])
def test_new_files_take_the_permissions_of_the_others(mode, folder_mode, copy_of, tmp_path):
    (folder := copy_of(TEXT)).chmod(folder_mode)
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for path in folder.iterdir():
        path.chmod(mode)
        os.chown(path, *owner)
    calibrate(ROWS, folder, method="softmax", output=tmp_path / "copy.edgeuq")
    calibrate(ROWS, folder, method="softmax")
    assert modes(folder) == {mode}
    with staged_bundle(folder, force=True) as staging:  # as `export --force`, with other names
        for path in TEXT.iterdir():
            shutil.copyfile(path, staging / path.name)
        seal(staging, open_bundle(TEXT).manifest)
    for each in (folder, tmp_path / "copy.edgeuq"):
        assert modes(each) == {mode} and stat.S_IMODE(each.stat().st_mode) == folder_mode
        assert {(path.stat().st_uid, path.stat().st_gid) for path in each.iterdir()} == {owner}
