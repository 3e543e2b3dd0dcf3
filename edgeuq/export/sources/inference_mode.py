"""What a saved graph must change to score as `model.eval()` would, whatever mode it was in."""

from edgeuq.errors import EdgeuqError

# By argument name, which ATen's dropout, recurrent and attention operators share.
INFERENCE_ARGUMENTS = {"train": False, "dropout_p": 0.0}


def batch_statistics_error(name: str) -> EdgeuqError:
    return EdgeuqError(
        f"{name} runs BatchNorm in training mode, so a row's result would depend on its batch. "
        "Call model.eval() before tracing or exporting it, and save it again."
    )
