"""Comparing the dropout that a model has in training with what a trace in eval mode reaches."""

from collections.abc import Callable, Iterator, Mapping

import torch

from edgeuq.bundle import Site
from edgeuq.export.dropout_calls import Call, intercept_dropout


def calls_made(module: torch.nn.Module, run: Callable[[], object]) -> dict[str, Call]:
    calls: dict[str, Call] = {}
    with (
        torch.no_grad(),
        intercept_dropout(module, lambda call, _: calls.update({call.name: call})),
    ):
        run()
    return calls


def training_calls(spare_copy: torch.nn.Module, run: Callable[[], object]) -> dict[str, Call]:
    for each in spare_copy.modules():
        each.training = not isinstance(each, torch.nn.modules.batchnorm._NormBase)
    try:
        with torch.random.fork_rng(devices=[]):
            return calls_made(spare_copy, run)
    except Exception:
        # Some models want targets in training. Their dropout modules are still listed.
        return {}


def rates_to_mark(in_eval: Mapping[str, Call], in_training: Mapping[str, Call]) -> dict[str, float]:
    """Attention passes a rate of 0 in eval mode, so its rate is the one seen in training."""
    rates = {name: call.rate or in_training.get(name, call).rate for name, call in in_eval.items()}
    return {
        name: rate
        for name, rate in rates.items()
        if in_eval[name].kind != "alpha"
        and rate < 1
        and (rate or in_eval[name].kind != "attention")
    }


def unreached_sites(
    module: torch.nn.Module,
    in_eval: Mapping[str, Call],
    in_training: Mapping[str, Call],
    marked: Mapping[str, float],
) -> Iterator[Site]:
    calls = {**in_training, **in_eval}
    for name, call in calls.items():
        if name not in marked and call.rate:
            reason = "alpha dropout is not sampled" if call.kind == "alpha" else "it drops all"
            only_training = "not found in the graph, as it runs only in training"
            yield Site(
                name=name, rate=call.rate, frozen=reason if name in in_eval else only_training
            )
    for path, each in module.named_modules():
        if isinstance(each, torch.nn.RNNBase) and each.dropout and each.num_layers > 1:
            yield Site(name=path or "rnn", rate=each.dropout, frozen="inside a recurrent layer")
        elif isinstance(each, torch.nn.MultiheadAttention) and each.dropout:
            yield Site(name=path, rate=each.dropout, frozen="inside MultiheadAttention")
        elif isinstance(each, torch.nn.modules.dropout._DropoutNd) and each.p and path not in calls:
            # Transformers keeps attention's rate in a module that is never called itself.
            parent = path.rpartition(".")[0]
            if f"{parent}.attention_dropout" not in calls and f"{parent}.dropout" not in calls:
                yield Site(name=path, rate=each.p, frozen="not found in the graph")
