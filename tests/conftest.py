"""Fixtures for all tests. Nothing here imports torch until a fixture that needs it is used."""

import gc
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from filelock import FileLock

from edgeuq.cli import main
from tests.blobs import EXAMPLE_TEXTS
from tests.hurrying import hurry
from tests.sharing import shared_folder

# Workers start on these, in this order, so that none is left alone with a long file at the end.
SLOWEST_FILES = [
    "export/test_transformers.py",
    "test_tutorials.py",
    "scoring/test_ray.py",
    "fit/test_exits.py",
    "test_docs.py",
    "audio/test_sources.py",
    "test_wheel.py",
    "fit/test_heads.py",
    "runtime/test_devices.py",
    "export/test_precision.py",
]


def pytest_configure(config):
    # Each worker has a core. ONNX Runtime's idle threads would spin on the other workers' cores.
    os.environ.setdefault("ORT_INTRA_OP_NUM_THREADS", "1")
    config.option.loadscopereorder = False  # xdist would start on the files with the most tests
    config.pluginmanager.import_plugin("tests.skips")


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: at for at, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_collection_finish():
    """Spare the collector from walking all that torch has imported, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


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
    folder = shared_folder(tmp_path_factory)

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
def transformer_bundle(export_once, tmp_path_factory):
    """The bundle of `tests.models.transformer(architecture)`, exported with these options."""

    def bundle(architecture, name=None, **options):
        def arguments():
            from tests.models import save_transformer

            folder = tmp_path_factory.mktemp(architecture)
            return {"source": save_transformer(architecture, folder), **options}

        assert name or not options, "a bundle with options needs a name of its own"
        return export_once(name or ("text" if architecture == "bert" else architecture), arguments)

    return bundle


@pytest.fixture(scope="session")
def text_bundle(transformer_bundle):
    """A tiny random BERT, with the labels negative, neutral and positive, of up to 64 tokens."""
    return transformer_bundle("bert")


@pytest.fixture(scope="session")
def sampled_everywhere(transformer_bundle):
    """The same BERT, with every dropout site sampled."""
    return transformer_bundle("bert", "all", sample="all")


@pytest.fixture(scope="session")
def reduced(transformer_bundle):
    """The same BERT, in a given precision."""
    return lambda name: transformer_bundle(
        "bert", f"text-{name}", precision=name, example=EXAMPLE_TEXTS
    )


@pytest.fixture(scope="session")
def sst2_bundle(export_once, data_folder):
    source = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return export_once("sst2", lambda: {"source": source})


@pytest.fixture
def hurried(monkeypatch):
    hurry(monkeypatch)


@pytest.fixture
def copy_of(tmp_path):
    return lambda bundle: Path(shutil.copytree(bundle, tmp_path / bundle.name))
