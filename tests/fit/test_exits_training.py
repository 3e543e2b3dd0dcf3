import itertools
import re
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from edgeuq.fit.altered_rows import altered_rows
from edgeuq.fit.distillation import class_losses
from edgeuq.fit.exits.training import _ExitHeads, _StackedGrus
from edgeuq.graph.edit import IR_VERSION, OPSET, Builder
from edgeuq.graph.exit_heads import add_decision, add_mean, offer
from tests.blobs import WORDS
from tests.models import word_tokenizer


def test_the_stacked_grus_are_pytorchs():
    torch.manual_seed(0)
    stacked, inputs = _StackedGrus(3, 5, 4), torch.randn(3, 2, 7, 5)
    from_inputs, from_state, biases = stacked.of_exit(1)
    reference, reset_first = torch.nn.GRU(5, 4, batch_first=True, bidirectional=True), [1, 0, 2]
    for side, suffix in enumerate(("", "_reverse")):
        own = from_inputs[side], from_state[side], *biases[side].chunk(2)
        for name, each in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), own, strict=True):
            gates = each.unflatten(0, (3, 4))[reset_first]
            getattr(reference, f"{name}_l0{suffix}").data = gates.flatten(0, 1)
    torch.testing.assert_close(stacked(inputs)[1], reference(inputs[1])[0])


@pytest.mark.parametrize("reads_text", [True, False])
def test_a_heads_graph_gives_padded_rows_what_training_gave_each_alone(reads_text):
    torch.manual_seed(0)
    positions, lengths = 3 + 2 * torch.randn(4, 9, 6), [9, 1, 4, 7]
    heads = _ExitHeads([positions.flatten(0, 1)] * 2, 3, reads_text).eval()
    inputs = [ir.val("x", ir.DataType.FLOAT, [4, 9, 6]), ir.val("mask", ir.DataType.INT64, [4, 9])]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="exit")
    build = Builder(graph)
    offer(graph, add_decision(build, *inputs, heads.weights(1))[1], "logits", [4, 3])
    offer(graph, add_mean(build, *inputs), "mean", [4, 6])
    content = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
    feed = {"x": positions.numpy(), "mask": (np.arange(9) < np.c_[lengths]).astype(np.int64)}
    logits, means = onnxruntime.InferenceSession(content).run(None, feed)
    for at, length in enumerate(lengths):
        alone = positions[at : at + 1, :length]
        np.testing.assert_allclose(logits[at], heads([alone] * 2)[1, 0].detach(), atol=1e-5)
        np.testing.assert_allclose(means[at], alone[0].mean(0), atol=1e-5)


def test_the_loss_heeds_unlikely_classes_but_not_how_far_a_masked_one_lies():
    def loss(own, teacher):
        return float(class_losses(torch.tensor([[own]]), torch.tensor([teacher]), unit=2.0))

    right = loss([9.0, 5, -3, -5], [9.0, 5, -3, -5])
    assert loss([10.0, 6, -2, -4], [9.0, 5, -3, -5]) == pytest.approx(right, abs=1e-6)
    assert loss([9.0, 5, -5, -3], [9.0, 5, -3, -5]) > 5 * right
    assert loss([9.0, 5, -3, -11], [9.0, 5, -3, -1e9]) == pytest.approx(right, abs=1e-3)


def altered(rows):
    prepare = SimpleNamespace(tokenizer=word_tokenizer().backend_tokenizer)
    return list(itertools.islice(altered_rows(rows, prepare), 1000))


def test_altered_copies_are_of_four_kinds_and_the_same_each_time():
    rows = ["p q r s t u", "V W X Y Z"]
    copies = altered(rows)
    assert copies == altered(rows) and len(set(copies)) > 100
    assert any(each in rows[0] and each != rows[0] for each in copies)
    assert any(each[0].islower() and each[-1].isupper() for each in copies)
    assert any(re.fullmatch("p q [V-Z] s t u|p [V-Z] r s t u|p q r [V-Z] t u", x) for x in copies)
    assert {word for each in copies for word in each.split()} > set(WORDS[:5])


def test_pairs_stay_pairs_and_a_script_without_spaces_is_cut_too():
    copies = altered([("a fine film", "it ends well"), "好看的电影", ("dull", " ")])
    assert all(all(each) for each in copies) and {"电影", "好看"} <= set(copies)
    assert {len(each) for each in copies if isinstance(each, tuple)} == {2}
