"""`edgeuq export` and `edgeuq score`, as typed at a shell."""

import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest

import edgeuq
from tests.blobs import blobs, sentences

EDGEUQ = [sys.executable, "-m", "edgeuq"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def as_csv(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def results(text):
    return [json.loads(line) for line in text.splitlines()]


def test_export_then_score_exactly_as_typed(tmp_path):
    import torch

    from tests.models import mlp

    rows, model = blobs(5)[0], mlp().eval()
    torch.save(model, tmp_path / "model.pt")

    def run(command, **options):
        shell = {"cwd": tmp_path, "capture_output": True, "text": True, "check": True}
        return subprocess.run([*EDGEUQ, *command.split()], **shell, **options)

    exported = run("export model.pt")
    assert all(word in exported.stdout for word in ("encoder.onnx", "parity error", "sampled"))
    assert [line[:19] for line in exported.stderr.splitlines()] == ["Warning: No scaling"]
    scored = run("score --method mc --k 20", input=as_csv(rows))
    assert scored.stderr == ""
    found = [list(row["probabilities"].values()) for row in results(scored.stdout)]
    np.testing.assert_allclose(found, model(torch.tensor(rows)).softmax(1).detach(), atol=5e-3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.edgeuq", "model.pt"]


def test_results_keep_input_order_across_windows(text_bundle, run_cli, tmp_path):
    texts = sentences(np.random.default_rng(0).integers(1, 70, 5000))
    (tmp_path / "rows.csv").write_text("id,text\n" + as_csv(enumerate(texts)))
    done = run_cli(
        "score", "rows.csv", "-b", text_bundle, "--keep", "id", "--method", "mc", "--k", 300
    )
    found = results(done.stdout)
    assert [(row["row"], row["id"]) for row in found] == [(i + 1, str(i)) for i in range(5000)]
    with pytest.warns(edgeuq.EdgeuqWarning):
        expected = edgeuq.load(text_bundle).score(texts, method="mc", k=300)
    np.testing.assert_allclose([row["entropy"] for row in found], expected.entropy, atol=1e-5)
    assert f"{sum(len(text.split()) > 62 for text in texts)} of 5,000 texts were cut" in done.stderr


def test_a_row_that_the_model_cannot_score_is_skipped_in_place(mlp_bundle, run_cli):
    rows = "1,2,3,4\nx,2,3,4\n3e38,-3e38,3e38,3e38\n1,2,3,4\n"
    assert "Row 2" in run_cli("score", "-b", mlp_bundle, input=rows).stderr
    done = run_cli("score", "-b", mlp_bundle, "--on-error", "skip", input=rows)
    first, second, third, fourth = results(done.stdout)
    assert second["error"].startswith("Row 2") and third["error"].startswith("Row 3")
    assert fourth == first | {"row": 4}
    assert "2 rows were skipped" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--k", "0"], 2, "--k"),
        (["--k", "10001"], 2, "10000"),
        (["--dropout-rate", "nan", "--method", "mc"], 1, "--dropout-rate"),
        (["--text-column", "body"], 1, "'body'"),
        (["--keep", "name"], 1, "'name'"),
        (["--text", "a film"], 2, "--text"),
        (["-o", "rows.csv"], 1, "would destroy an input"),
        (["-o", "no/such.csv"], 1, "folder exists"),
    ],
)
def test_bad_usage_is_named_and_loses_nothing(
    text_bundle, run_cli, tmp_path, arguments, status, message
):
    files = {"rows.csv": "text\na film\n", "out.csv": "earlier"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    done = run_cli("score", "rows.csv", "-b", text_bundle, "-o", "out.csv", *arguments)
    assert done.exit_code == status and message in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_a_line_is_answered_as_it_arrives_and_ctrl_c_is_quiet(text_bundle):
    with subprocess.Popen(
        [*EDGEUQ, "score", "-b", text_bundle],
        **PIPES,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        for number in (1, 2):
            print("a fine film", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["row"] == number
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, "")


def test_a_closed_pipe_is_quiet(mlp_bundle, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(blobs(20_000)[0]))
    command = [*EDGEUQ, "score", tmp_path / "rows.csv", "-b", mlp_bundle]
    with subprocess.Popen(command, **PIPES) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


def test_a_terminal_gets_a_table_and_a_progress_bar(mlp_bundle, tmp_path):
    (tmp_path / "rows.csv").write_text(as_csv(blobs(3)[0]))
    command = [*EDGEUQ, "score", tmp_path / "rows.csv", "-b", mlp_bundle]
    for extra, expected in (([], "confidence"), (["-o", tmp_path / "out.csv"], "100%")):
        screen, terminal = pty.openpty()
        environment = os.environ | {"TERM": "xterm"}
        subprocess.run(
            [*command, *extra], stdout=terminal, stderr=terminal, env=environment, check=True
        )
        shown = os.read(screen, 65536).decode()
        os.close(screen), os.close(terminal)
        assert expected in shown and '{"row"' not in shown


def test_help_imports_neither_numpy_nor_onnxruntime():
    command = [sys.executable, "-X", "importtime", "-m", "edgeuq", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"numpy", "onnxruntime"}


def test_named_columns_that_cannot_be_matched_bring_a_warning(mlp_bundle, run_cli):
    named, bare = (
        run_cli("score", "-b", mlp_bundle, input=f"{h}1,2,3,4\n") for h in ("d,c,b,a\n", "")
    )
    assert "'d', 'c', 'b', 'a' are read in that order" in named.stderr
    assert (named.stdout, bare.stderr) == (bare.stdout, "")
