"""`--engine ray`, on one real Ray cluster that listens on loopback only."""

import csv
import json
import pkgutil
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import pytest
import tomllib
from PIL import Image

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning, ReadOptions
from edgeuq.calibration import calibrate
from edgeuq.scoring import RowCounts, score
from edgeuq.scoring.cluster.connection import STARTS_DASHBOARD, connected, import_ray
from tests.backports import catch_warnings
from tests.blobs import sentences
from tests.recordings.pump import pump_bundle, recording

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="processes are found in /proc"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:ray"),
]

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
# Another folder in each process, so a worker finds nothing by the driver's paths.
DRIVERS_DISK = Path("/proc/self/cwd")


@pytest.fixture(scope="module")
def address():
    """The cluster that edgeuq starts by default. Ray keeps its token under HOME."""
    ray = import_ray()
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", scratch)
        patch.setenv("RAY_TMPDIR", scratch)  # short, as a socket's path must be
        # As if the caller had imported Ray first, which is the harder case for loopback.
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)
        with connected(None):
            yield ray.get_runtime_context().gcs_address


def ray_processes():
    import_ray()
    import psutil  # comes with Ray

    return psutil.Process().children(recursive=True)


def scoring_workers():
    """Those that have loaded a model, which is when they first import ONNX Runtime."""
    return [
        process
        for process in ray_processes()
        if process.status() != "zombie"
        and "onnxruntime" in Path(f"/proc/{process.pid}/maps").read_text()
    ]


def table(path):
    def value(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    with Path(path).open(newline="") as file:
        return [{name: value(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def assert_same_results(found, expected):
    assert table(found) == [pytest.approx(row, abs=1e-5) for row in table(expected)]


def test_the_one_private_name_is_still_how_ray_starts_its_dashboard():
    ray, advice = import_ray(), "Read how this Ray starts its dashboard, and adapt connection.py."
    path, _, method = STARTS_DASHBOARD.rpartition(".")
    node = pkgutil.resolve_name(path)
    assert hasattr(node, method), advice
    assert method in node.start_head_processes.__code__.co_names, advice
    major, minor = map(int, ray.__version__.split(".")[:2])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    allowed = f"ray[data]>={major}.{minor},<{major}.{minor + 1}"
    assert project["optional-dependencies"]["ray"] == [allowed], advice


def test_no_other_private_name_is_in_use():
    source = "".join(path.read_text() for path in Path(edgeuq.__file__).parent.rglob("*.py"))
    assert re.findall(r"\bray(?:\.\w+)*\._[a-z][\w.]*", source) == [STARTS_DASHBOARD]
    assert "unittest" not in source


def test_without_the_private_name_no_cluster_is_started(monkeypatch):
    ray, started = import_ray(), []
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: started.append(options))
    monkeypatch.setattr(ray, "shutdown", lambda **options: None)
    monkeypatch.delattr(STARTS_DASHBOARD)
    with pytest.raises(EdgeuqError, match=r"did not start.*start_api_server"), connected(None):
        pass
    assert started == []


def test_the_default_cluster_stays_on_loopback_and_reports_nothing(address):
    processes = ray_processes()
    sockets = [each for process in processes for each in process.net_connections()]
    ends = [ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end]
    assert ends and all((getattr(end, "ipv4_mapped", None) or end).is_loopback for end in ends)
    commands = {" ".join(process.cmdline()): process for process in processes}
    # That process asks the clouds' metadata services, even with usage reports off.
    assert not any("dashboard.py" in command for command in commands)
    server = next(process for command, process in commands.items() if "gcs_server " in command)
    assert server.environ()["RAY_USAGE_STATS_ENABLED"] == "0"


def test_ray_prints_nothing_while_the_caller_still_can(address, capfd):
    from ray._private.worker import print_to_stdstream  # as Ray reports a worker's death

    before, death = sys.stdout, {"lines": ["A worker died"], "pid": "raylet", "is_err": False}
    with connected(None):
        for work in ((print_to_stdstream, death, False), (lambda: print("my thread"),)):
            thread = threading.Thread(target=work[0], args=work[1:])
            thread.start()
            thread.join()
        print("mine", flush=True)
    assert sys.stdout is before and capfd.readouterr().out == "my thread\nmine\n"


def test_results_equal_the_local_ones_though_a_worker_is_killed(
    address, text_bundle, copy_of, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    bundle, rng = copy_of(text_bundle), np.random.default_rng(0)
    labels = rng.choice(["negative", "neutral", "positive"], 300)
    labelled = map(",".join, zip(sentences([9] * 300, seed=1), labels, strict=True))
    Path("labelled.csv").write_text("\n".join(["text,label", *labelled]))
    with catch_warnings(action="ignore"):  # the labels are random
        calibrate("labelled.csv", bundle, method="mc", k=5, seed=3)
    texts = sentences(rng.integers(0, 70, 6000))  # some are empty, and some too long
    texts[1024:1536] = [""] * 512  # a whole parcel
    Path("rows.csv").write_text("id,text\n" + "".join(f"n{i},{t}\n" for i, t in enumerate(texts)))
    options = {"method": "mc", "k": 5, "seed": 3, "coverage": 0.8, "measure": "entropy"}
    options |= {"reading": ReadOptions(keep=("id",), on_error="skip"), "keep_top": True}
    steps, killed = [], []

    def kill_one_midway(step, fraction):
        steps.append((step, fraction))
        if len(steps) == 3:
            killed.append(scoring_workers()[0])
            killed[0].kill()

    with pytest.warns(EdgeuqWarning, match="texts were cut") as local_warnings:
        counts = score("rows.csv", bundle, output="local.csv", **options)
    with pytest.warns(EdgeuqWarning) as ray_warnings:
        options |= {"engine": "ray", "workers": 2, "on_progress": kill_one_midway}
        assert score("rows.csv", DRIVERS_DISK / bundle.name, output="ray.csv", **options) == counts
    assert len(killed) == 1 and steps[-1] == (f"{counts.scored:,} rows", 1)
    assert capfd.readouterr() == ("", "")
    assert [row["id"] for row in table("ray.csv")] == [f"n{i}" for i in range(6000)]
    assert_same_results("ray.csv", "local.csv")
    ours = [str(each.message) for each in ray_warnings if each.category is EdgeuqWarning]
    assert ours == [str(each.message) for each in local_warnings]


def test_images_travel_as_bytes_and_keep_their_names(
    address, mlp_bundle, copy_of, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    bundle = copy_of(mlp_bundle)  # its four numbers can be the pixels of a grey image
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["preprocess"] = {"kind": "image", "size": [2, 2], "channels": 1}
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    folder = DRIVERS_DISK / "photos"
    folder.mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(70, 2, 2))):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number:02}.png")
    (folder / "40.png").write_text("not an image")
    (folder / "50.png").unlink()
    (folder / "50.png").symlink_to("/proc/self/mem")  # a file that not even root can read
    skip = ReadOptions(on_error="skip")
    assert score(folder, bundle, output="local.csv", reading=skip) == RowCounts(
        scored=68, skipped=2
    )
    score(folder, bundle, output="ray.csv", reading=skip, engine="ray", workers=1)
    assert_same_results("ray.csv", "local.csv")
    assert table("ray.csv")[40]["error"].startswith(f"Row 41: {folder / '40.png'} is not an image")


def test_the_first_bad_row_stops_the_job_and_the_old_output_stays(
    address, mlp_bundle, run_cli, tmp_path
):
    rows = ["1,2,3,4"] * 9000
    rows[5000], rows[8500] = "3e38,-3e38,3e38,3e38", "x,2,3,4"  # the driver meets the second first
    files = {"rows.csv": "\n".join(rows), "out.csv": "earlier"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    command = ["score", "rows.csv", "-b", mlp_bundle, "-o", "out.csv"]
    done = run_cli(*command, "--engine", "ray", "--workers", 1)
    assert (done.exit_code, done.stderr) == (1, run_cli(*command).stderr)
    assert "Row 5001" in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_an_endless_input_is_read_a_bounded_way_ahead(address, mlp_bundle, tmp_path, monkeypatch):
    from edgeuq.tables import Rows

    ahead, read = [], 0

    def endless(*arguments, **options):
        nonlocal read
        while read < 1000:
            read += 1
            yield Rows(np.array([read]), np.ones((1, 4), np.float32))

    def watch(step, fraction):
        if step.endswith("rows"):
            ahead.append(read - int(step.split()[0]))
        if len(ahead) == 10:
            raise BrokenPipeError

    monkeypatch.setattr("edgeuq.scoring.pipeline.read_chunks", endless)
    with pytest.raises(BrokenPipeError):
        score("rows", mlp_bundle, engine="ray", workers=1, on_progress=watch)
    assert ahead == [3] * 10


def test_by_address_a_line_is_answered_as_it_arrives_and_ctrl_c_is_quiet(address, text_bundle):
    flags = ["--engine", "ray", "--address", address, "--workers", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "edgeuq", "score", "-b", text_bundle, *flags],
        **PIPES,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        for number in (1, 2):
            print("a fine film", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["row"] == number
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stdout.read(), process.stderr.read()) == (130, "", "")


def test_workers_with_another_edgeuq_say_so(address, text_bundle, monkeypatch):
    monkeypatch.setattr("edgeuq.scoring.cluster.driver.VERSION", "99.0")
    with pytest.raises(EdgeuqError, match=r"worker on .* has edgeuq .* Install edgeuq 99\.0"):
        score(bundle=text_bundle, texts=["a film"], engine="ray", workers=1)


def test_a_cluster_with_another_ray_is_named(address, text_bundle):
    program = (
        "from edgeuq.scoring.cluster.connection import import_ray;"
        "import_ray().__version__ = '2.0.0';"
        "from edgeuq.cli import main; main()"
    )
    flags = ["-b", text_bundle, "--text", "a film", "--engine", "ray", "--address", address]
    done = subprocess.run([sys.executable, "-c", program, "score", *flags], **PIPES, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert f"runs Ray {import_ray().__version__} on" in done.stderr
    assert "this is Ray 2.0.0" in done.stderr


def test_an_address_that_nothing_answers_is_named(text_bundle):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        flags = ["-b", text_bundle, "--text", "a film", "--engine", "ray", "--address", address]
        done = subprocess.run([sys.executable, "-m", "edgeuq", "score", *flags], **PIPES, text=True)
    assert done.returncode == 1 and f"No Ray cluster answers at {address}" in done.stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--workers 2", 2, "Add --engine ray"),
        ("--engine ray --address ray://127.0.0.1:0", 1, "HOST:PORT"),
        ("--engine ray --address 127.0.0.1:99999", 1, "HOST:PORT"),
        ("--engine ray --threads 999", 1, "the 999 CPU that a worker needs"),
        ("--engine ray --device cuda --threads 999", 1, "and 1 GPU"),
        ("--engine ray --device cuda:1", 1, "Use --device cuda"),
        ("--engine ray --device abacus", 1, "Unknown device"),
        ("--engine ray --coverage 0.9", 1, "not calibrated"),
        ("--engine ray --early-exit", 1, "has no exits"),
    ],
)
def test_bad_options_are_named(address, text_bundle, run_cli, flags, status, message):
    done = run_cli("score", "-b", text_bundle, "--text", "a film", *flags.split())
    assert done.exit_code == status and message in done.stderr


def test_a_missing_extra_is_named(text_bundle, run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    done = run_cli("score", "-b", text_bundle, "--text", "a film", "--engine", "ray")
    assert done.exit_code == 1 and 'pip install ".[ray]"' in done.stderr


def test_events_are_the_local_ones(address, tmp_path_factory, tmp_path):
    bundle, file = pump_bundle(tmp_path_factory.mktemp("pump")), tmp_path / "run.csv"
    recording(0).to_csv(file, index=False)
    for engine in ("local", "ray"):
        options = {"engine": engine, "workers": 1} if engine == "ray" else {}
        score(file, bundle, output=tmp_path / f"{engine}.csv", events=True, **options)
    assert len(table(tmp_path / "local.csv")) > 1
    assert_same_results(tmp_path / "ray.csv", tmp_path / "local.csv")
