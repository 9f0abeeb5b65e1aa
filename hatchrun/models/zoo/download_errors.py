"""Saying why pretrained weights could not be had."""

import errno
import pickle
from collections.abc import Iterator
from http import HTTPStatus

import safetensors

DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)
CACHES = "HF_HOME for timm's weights, and TORCH_HOME for torchvision's"


def explain_download(name: str, error: BaseException) -> str:
    return (
        f"Could not load the pretrained weights of {name}: {_cause(error)} Or train from scratch "
        "with task.model=convnet."
    )


def _cause(error: BaseException) -> str:
    """The hub's client blames the connection for most faults, so look at what led to its error."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    for cause in _chain(error):
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int) and status >= HTTPStatus.BAD_REQUEST:
            return _refusal(status)
        if isinstance(cause, OfflineModeIsEnabled):
            return "they are not in the cache, and HF_HUB_OFFLINE forbids a download. Unset it."
        if isinstance(cause, OSError) and cause.errno in DISK_FAULTS:
            return f"{cause}. Make room, or name another folder for the cache: {CACHES}."
        if isinstance(cause, safetensors.SafetensorError | pickle.UnpicklingError):
            return f"the cached file is damaged. Delete it from the cache: {CACHES}."
    said = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:200]
    if any(isinstance(cause, OSError) for cause in _chain(error)):
        return f"{said}. Check the network."
    return f"{type(error).__name__}: {said}. Choose another model or task.image_size."


def _refusal(status: int) -> str:
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            f"the server refused access (HTTP {status}). For a gated model, accept its terms on "
            "its page and run `hf auth login`. Otherwise your token is not valid, or a proxy or "
            "mirror does not allow this model."
        )
    if status == HTTPStatus.NOT_FOUND:
        return f"the server does not have them (HTTP {status}). Choose another model or mirror."
    return f"the server answered HTTP {status}. Try again later."


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
