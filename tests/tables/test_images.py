import pytest

from edgeuq.errors import EdgeuqError, EdgeuqWarning
from edgeuq.modalities.image import Images
from edgeuq.modalities.sources import read_all

IMAGE = Images(None, ()).reader
FILES = ["cat/a.png", "cat/old/b.JPG", "dog/c.jpeg"]


@pytest.fixture
def folder(tmp_path):
    for name in [*FILES, "cat/.hidden.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def test_subfolders_are_labels(folder):
    (folder / "dog/loop").symlink_to(folder)
    chunk = read_all(folder, IMAGE)
    assert chunk.inputs == [folder / name for name in FILES]
    assert (chunk.labels, chunk.kept) == (["cat", "cat", "dog"], {"file": FILES})


def test_flat_folder_and_single_file_have_no_labels(folder):
    for source in (folder / "dog", folder / "dog/c.jpeg"):
        chunk = read_all(source, IMAGE)
        assert (chunk.inputs, chunk.labels) == ([folder / "dog/c.jpeg"], None)


def test_other_files_are_named(folder):
    for name in ("d.avif", "e.heic", "notes.txt"):
        (folder / "dog" / name).touch()
    with pytest.warns(EdgeuqWarning, match=r"suffix: 'dog/notes.txt'\.$"):
        assert read_all(folder, IMAGE).kept["file"][-2:] == ["dog/d.avif", "dog/e.heic"]


def test_listed_paths_are_relative_to_the_list(folder, read):
    chunk = read("Image Path,label\ndog/c.jpeg,1\n", IMAGE)
    assert (chunk.inputs, chunk.kept) == ([folder / "dog/c.jpeg"], {"file": ["dog/c.jpeg"]})
    with pytest.raises(EdgeuqError, match="Row 2: there is no file"):
        read("dog/c.jpeg\ndog/absent.png\n", IMAGE, "list.txt")
