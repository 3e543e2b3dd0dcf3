"""Fixtures for all tests. Nothing here imports torch until a fixture that needs it is used."""

import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from filelock import FileLock

from edgeuq.cli import main


@pytest.fixture(autouse=True)
def no_ambient_bundle(monkeypatch):
    monkeypatch.delenv("EDGEUQ_BUNDLE", raising=False)


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("EDGEUQ_DATA"):
        pytest.skip("set EDGEUQ_DATA to the folder of labelled data sets")
    return Path(os.environ["EDGEUQ_DATA"]).resolve()


@pytest.fixture(scope="session")
def gpu():
    if not os.environ.get("EDGEUQ_GPU"):
        pytest.skip("run `make test-gpu`, or set EDGEUQ_GPU to a device such as cuda")
    return os.environ["EDGEUQ_GPU"]


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Runs `edgeuq` in an empty folder. The result has exit_code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, input=None):
        return CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)

    return run


@pytest.fixture(scope="session")
def export_once(tmp_path_factory):
    """Exports a bundle once for all workers. Copy it before changing it."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base

    def exported(name, make_arguments):
        target = folder / f"{name}.edgeuq"
        with FileLock(folder / f"{name}.exporting"):
            if not target.exists():
                from tests.models import quiet_export

                quiet_export(output=target, **make_arguments())
        return target

    return exported


@pytest.fixture(scope="session")
def mlp_bundle(export_once):
    """4 numbers to the classes a, b and c; `tests.blobs.blobs` draws more rows like its own."""

    def arguments():
        from tests.models import trained_mlp

        return {"source": trained_mlp(), "labels": ["a", "b", "c"]}

    return export_once("mlp", arguments)


@pytest.fixture(scope="session")
def text_bundle(export_once, tmp_path_factory):
    """A tiny random BERT, with the labels negative, neutral and positive, of up to 64 tokens."""

    def arguments():
        from tests.models import save_transformer

        return {"source": save_transformer("bert", tmp_path_factory.mktemp("bert"))}

    return export_once("text", arguments)


@pytest.fixture(scope="session")
def sampled_everywhere(export_once, tmp_path_factory):
    """The same BERT, with every dropout site sampled."""

    def arguments():
        from tests.models import save_transformer

        return {"source": save_transformer("bert", tmp_path_factory.mktemp("all")), "sample": "all"}

    return export_once("all", arguments)


@pytest.fixture(scope="session")
def sst2_bundle(export_once, data_folder):
    source = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return export_once("sst2", lambda: {"source": source})


@pytest.fixture
def copy_of(tmp_path):
    return lambda bundle: Path(shutil.copytree(bundle, tmp_path / bundle.name))
