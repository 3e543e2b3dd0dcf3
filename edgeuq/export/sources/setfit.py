"""A SetFit model: a sentence encoder, its pooling and a head, as one module."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.hub import find_file, read_json
from edgeuq.export.sources.libraries import explained, quiet_transformers
from edgeuq.export.sources.pretrained import load_config
from edgeuq.export.sources.setfit_head import load_head
from edgeuq.export.sources.source import Source, StoredLabels, TextRules
from edgeuq.export.sources.weights import refuse_mismatch

HEAD_FILE = "model_head.pkl"
# From states of [rows, tokens, units] and a mask of [rows, tokens, 1], in the order of joining.
_POOLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e4).amax(1),
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _POOLS["mean"](states, mask * mask.cumsum(1)),
    "lasttoken": lambda states, mask: _POOLS["mean"](
        states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    ),
}
_OLDER_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_OLDER_NAMES |= {"weightedmean": "weightedmean_tokens"}


class SentenceClassifier(nn.Module):
    def __init__(self, body: nn.Module, pools: Sequence[str], head: nn.Module) -> None:
        super().__init__()
        self.body, self.pools, self.head = body, pools, head

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        states = self.body(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask[..., None].to(states.dtype)
        return self.head(torch.cat([_POOLS[name](states, mask) for name in self.pools], dim=1))


class _UnitLength(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


def load_setfit(location: str, description: str, head_file: Path, *, trust_pickle: bool) -> Source:
    head, classes = load_head(head_file, trust=trust_pickle)
    settings = read_json(location, "config_setfit.json")
    with explained(f"Cannot load the body of {description}", "Save it again with save_pretrained."):
        listing = read_json(location, "modules.json")
        steps = [(each["type"].rpartition(".")[2], each["path"]) for each in listing]
        if [kind for kind, _ in steps[:2]] != ["Transformer", "Pooling"] or steps[0][1]:
            raise _not_reproduced(description, "a body other than a Transformer and its Pooling")
        if read_json(location, "config_sentence_transformers.json").get("default_prompt_name"):
            raise _not_reproduced(description, "a prompt before each text")
        layers = [_layer(location, *step, description) for step in steps[2:]]
        layers += [_UnitLength()] if settings.get("normalize_embeddings") else []
        pools = _pools(read_json(location, f"{steps[1][1]}/config.json"))
        body = _body(location, description)
    texts = read_json(location, "sentence_bert_config.json")
    return Source(
        description=description,
        form="setfit",
        module=SentenceClassifier(body, pools, nn.Sequential(*layers, head)).eval(),
        config=body.config,
        assets=location,
        labels=_labels(settings.get("labels"), classes),
        texts=TextRules(texts.get("max_seq_length"), bool(texts.get("do_lower_case")), pairs=False),
    )


def _body(location: str, description: str) -> Any:
    with quiet_transformers():
        import transformers

        config = load_config(location)
        loader = transformers.AutoModel
        if config.is_encoder_decoder:
            loader = transformers.AutoModelForTextEncoding
        body, report = loader.from_pretrained(
            location, config=config, dtype=torch.float32, output_loading_info=True
        )
    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    refuse_mismatch(description, type(body).__name__, missing=missing)
    return body


def _pools(settings: dict[str, Any]) -> list[str]:
    named = settings.get("pooling_mode") or [
        name for name in _POOLS if settings.get(f"pooling_mode_{_OLDER_NAMES.get(name, name)}")
    ]
    names = [named] if isinstance(named, str) else list(named)
    if not names or not set(names) <= _POOLS.keys():
        raise ValueError(f"its pooling is not one of {', '.join(_POOLS)}")
    return names


def _layer(location: str, kind: str, folder: str, description: str) -> nn.Module:
    if kind == "Normalize":
        return _UnitLength()
    settings = read_json(location, f"{folder}/config.json")
    package, _, activation = settings.get("activation_function", "").rpartition(".")
    if kind != "Dense" or settings.get("use_residual") or not package.startswith("torch.nn."):
        raise _not_reproduced(description, f"the step {folder}")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    dense = nn.Sequential(OrderedDict(linear=linear, activation=getattr(nn, activation)()))
    if file := find_file(location, f"{folder}/model.safetensors"):
        from safetensors.torch import load_file

        dense.load_state_dict(load_file(file))
    elif file := find_file(location, f"{folder}/pytorch_model.bin"):
        dense.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    else:
        raise ValueError(f"{folder} has no weights")
    return dense


def _labels(names: list[str] | None, classes: list[Any] | None) -> StoredLabels:
    """A head that was fitted to texts has its own order, whatever the config's list says."""
    if classes is None:
        return StoredLabels(tuple(names or ()))
    are_positions = names and all(each in range(len(names)) for each in classes)
    return StoredLabels(
        tuple(str(names[int(c)] if names and are_positions else c) for c in classes)
    )


def _not_reproduced(name: str, what: str) -> EdgeuqError:
    return EdgeuqError(
        f"{name} has {what}, which is not reproduced here. Wrap it in a module of your own that "
        "takes token ids, and export that."
    )
