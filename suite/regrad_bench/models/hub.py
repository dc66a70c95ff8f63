"""A pretrained model's files, by its name on the Hugging Face Hub or from a folder."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from regrad_bench.core.hashing import of_file, of_values
from regrad_bench.core.paths import typed_path
from regrad_bench.core.privacy import folder_name
from regrad_bench.errors import UserError

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
HOW_TO_GET = (
    "Name an image model on huggingface.co, or a folder made by "
    "`hf download NAME --local-dir FOLDER`."
)
NEEDS_PACKAGES = "Pretrained models need timm and transformers: pip install 'regrad[pretrained]'."
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def pretrained_label(source: str) -> str:
    """What a record calls the model: never a path."""
    path = typed_path(source)
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        return folder_name(path.resolve())
    if os.path.lexists(path) or not _HUB_NAME.fullmatch(source):
        raise UserError(f"{source} is neither a folder nor a model's name. {HOW_TO_GET}")
    return source


def checkpoint_files(source: str) -> list[Path]:
    """Those that say what the model is, all in one folder. What is not cached is downloaded."""
    pretrained_label(source)
    find = _in_folder(folder) if (folder := typed_path(source)).is_dir() else _on_hub(source)
    if not (config := find(CONFIG)):
        raise UserError(f"{source} has no {CONFIG}. {HOW_TO_GET}")
    files, names = [config, find(PROCESSOR)], [WEIGHTS]
    if not find(WEIGHTS) and (index := find(SHARD_INDEX)):
        files.append(index)
        names = sorted(set(read_config(index)["weight_map"].values()))
    # transformers would read this file in their place.
    names = [own] if (own := read_config(config).get("transformers_weights")) else names
    for name in names:
        if not (name.endswith(".safetensors") and (weights := find(name))):
            raise UserError(
                f"{source} has no weights as safetensors ({name}). Other formats are pickles, "
                "which can run code, and so are never read."
            )
        files.append(weights)
    return [file for file in files if file]


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name} holds no JSON object: {error}") from error


def files_digest(files: tuple[Path, ...]) -> str:
    """A name on the hub stands for whatever was last uploaded."""
    return of_values(map(of_file, files))


@contextmanager
def loading_explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(f"{NEEDS_PACKAGES} {error}") from error
    except Exception as error:  # the hub, the file system and safetensors each have their own
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the pretrained model {name} ({cause}). {HOW_TO_GET}"
        ) from error


def _in_folder(folder: Path) -> Callable[[str], Path | None]:
    return lambda name: folder.resolve() / name if (folder / name).is_file() else None


def _on_hub(source: str) -> Callable[[str], Path | None]:
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import logging

    logging.set_verbosity_error()  # or each retry adds its own lines to the message

    def find(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(source, name))
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            if name != CONFIG and _is_absent(source, name, error):
                return None
            response = getattr(error, "response", None) or getattr(
                error.__cause__, "response", None
            )
            if response is not None and response.status_code in (401, 403, 404):
                raise UserError(
                    f"There is no folder {source}, and huggingface.co has no such model that you "
                    f"may read (HTTP {response.status_code}). {HOW_TO_GET}"
                ) from error
            raise UserError(
                f"{source} has not been downloaded, and huggingface.co cannot be reached. "
                f"Elsewhere, run `hf download {source} --local-dir FOLDER`, and name that folder."
            ) from error

    return find


def _is_absent(source: str, name: str, error: Exception) -> bool:
    """Offline, the cache cannot always tell a file that the model lacks from one not fetched."""
    from huggingface_hub import errors, try_to_load_from_cache

    if isinstance(error, errors.LocalEntryNotFoundError):
        return name == PROCESSOR or try_to_load_from_cache(source, name) is not None
    return isinstance(error, errors.EntryNotFoundError)
