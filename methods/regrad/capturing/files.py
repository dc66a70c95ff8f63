"""Captures as safetensors files. docs/capture.md describes the format."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regrad.capturing.call_record import CallRecord, Calls, GradientsByName
from regrad.core.atomic_write import atomic_write

FORMAT = "regrad.capture"
VERSION = 1
_ACTIVATIONS = ("outputs", "inputs")  # optional in a record


def save(calls: Calls, params: dict[str, Tensor], path: str | PathLike[str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors: dict[str, Tensor] = {}

    def store(prefix: str, gradients: Any) -> dict[str, str | None]:
        keys: dict[str, str | None] = dict.fromkeys(gradients)
        for name, grad in gradients.items():
            if grad is None:
                continue
            key = keys[name] = f"{prefix}/{name}"
            if not isinstance(grad, Tensor):
                raise TypeError(f"cannot save {key!r}: it is a {type(grad).__name__}, not a tensor")
            # safetensors takes only dense, contiguous tensors that share no memory.
            dense = grad.detach().to_dense()
            tensors[key] = dense.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return keys

    layers = {
        name: [
            {
                field: store(f"layers/{name}/{call}/{field}", held)
                for field, held in vars(record).items()
                if held or field not in _ACTIVATIONS
            }
            for call, record in enumerate(records)
        ]
        for name, records in calls.items()
    }
    index = json.dumps({"layers": layers, "params": store("params", params)})
    with atomic_write(path) as draft:
        draft.touch()
        usual_mode = draft.stat().st_mode  # safetensors would let only the owner read it
        try:
            save_file(tensors, draft, {"format": FORMAT, "version": str(VERSION), "index": index})
        except SafetensorError as error:
            raise OSError(f"cannot save {path}: {error}") from error
        draft.chmod(usual_mode)


def load(path: str | PathLike[str]) -> tuple[Calls, dict[str, Tensor]]:
    from safetensors import SafetensorError, safe_open

    with Path(path).open("rb") as raw:
        start = raw.read(9)
    if start[8:] != b"{":  # a safetensors file starts with eight bytes of length, then JSON
        pickled = start.startswith((b"PK\x03\x04", b"\x80"))
        kind = "a pickle or torch.save file, which regrad never opens" if pickled else None
        kind = kind or ("not a safetensors file" if start else "empty")
        raise ValueError(f"{path} is not a capture: it is {kind}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            # Cloned, so that nothing stays mapped to a file that may change.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from error

    def fetch(keys: dict[str, str | None]) -> GradientsByName:
        return {name: None if key is None else tensors[key] for name, key in keys.items()}

    def record(keys: dict[str, Any]) -> CallRecord:
        activations = (
            {path: tensors[key] for path, key in keys.get(field, {}).items()}
            for field in _ACTIVATIONS
        )
        return CallRecord(fetch(keys["grad_outputs"]), fetch(keys["grad_inputs"]), *activations)

    try:
        index = json.loads(metadata["index"])
        calls = {name: list(map(record, records)) for name, records in index["layers"].items()}
        params = {name: grad for name, grad in fetch(index["params"]).items() if grad is not None}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its index cannot be read ({error!r})") from error
    return calls, params


def _check_format(path: object, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is not a capture: it is a safetensors file of something else")
    if (version := metadata.get("version")) != str(VERSION):
        raise ValueError(
            f"{path} is a capture of format version {version}, and this regrad reads version "
            f"{VERSION}. Upgrade regrad"
        )
