"""A cell's digests, as its record keeps them."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from hashlib import scrypt
from importlib.metadata import version
from pathlib import Path

import torch

from regrad_bench.core.hashing import of_file, of_tensor, of_values
from regrad_bench.core.paths import typed_path
from regrad_bench.core.private_settings import private_settings
from regrad_bench.data.identity import DataIdentity
from regrad_bench.data.sources import identify_data, load_data
from regrad_bench.execution.planning import Job, built_in_names, is_plugin_data
from regrad_bench.models import build_model, input_channels, is_plugin_model
from regrad_bench.papers.attack.images import find_targeted_images
from regrad_bench.papers.attack.pretrained import load_pretrained
from regrad_bench.plugins.code import code_of_file, code_of_module
from regrad_bench.plugins.contents import contents_of
from regrad_bench.plugins.loading import file_of, find_plugin, group_of, installed, split_name
from regrad_bench.plugins.methods import build_method
from regrad_bench.records import Digests
from regrad_bench.treatments.catalog import build_rule

_CONFIGURATIONS = ("config.json", "preprocessor_config.json")


def digests_of(job: Job, *, loading: bool = True) -> Digests:
    """This runs the cell's plug-ins. Unless `loading`, unchanged files of data are not read."""
    digests = {"regrad": {"version": version("regrad")}}
    # What a dense baseline needs comes first, so that the rule's code cannot change it.
    digests |= _of_attack(job) if job.cell.attack else _of_training(job, loading)
    names = built_in_names()
    if job.cell.rule.name not in names["rule"]:
        digests["rule"] = _of_plugin("rule", str(job.rule), partial(build_rule, job.rule))
    if job.cell.method not in names["method"]:
        digests["method"] = _of_plugin("method", job.method, partial(build_method, job.method))
    return digests


def _of_training(job: Job, loading: bool) -> Digests:
    source, size = job.plugins.get("data", job.source), job.cell.size
    if loading:
        data = DataIdentity.of(load_data(source, size, job.token))
    else:
        data = identify_data(source, size, job.token)
    code = _code("regrad.data", source) if is_plugin_data(source) else {}
    digests = {"data": {"images": data.digest, **code}}
    if is_plugin_model(job.model):
        shape = {"num_classes": data.num_classes, "size": size}
        channels = cache(partial(input_channels, job.model, channels=data.channels, **shape))
        digests["model"] = _of_plugin(
            "model", job.model, lambda: build_model(job.model, channels=channels(), **shape)
        )
    return digests


def _of_plugin(kind: str, text: str, build: Callable[[], object]) -> dict[str, str]:
    with torch.random.fork_rng([]):  # a file may draw numbers as it is imported
        torch.default_generator.manual_seed(0)
        builder = find_plugin(kind, split_name(text)[0], ())
    digests = _code(group_of(kind), text) | {
        "weights or configuration": contents_of(build, builder)
    }
    if hidden := private_settings(text):
        # Slow, and too short to confirm a guess at a password.
        digest = scrypt(ascii(hidden).encode(), salt=b"regrad", n=2**14, r=8, p=1, dklen=3)
        digests["hidden settings"] = digest.hex()
    return digests


def _code(group: str, text: str) -> dict[str, str]:
    if file := file_of(text):
        return code_of_file(typed_path(file))
    entry = installed(group)[split_name(text)[0]]
    return {"entry point": of_values([entry.value])} | code_of_module(entry.module)


def _of_attack(job: Job) -> Digests:
    assert job.cell.attack
    images = find_targeted_images(job.source, job.cell.attack.images)
    content = [*map(of_file, images.files), images.labels.tolist(), images.targets.tolist()]
    labels = (job.cell.model, *job.cell.attack.victims)
    weights = dict(zip(labels, map(_of_pretrained, job.weights), strict=True))
    return {"data": {"images": of_values(content)}, "weights": weights}


def _of_pretrained(source: str) -> str:
    """As it is loaded, since a name on the hub stands for whatever was last uploaded."""
    tensors = load_pretrained(source, "cpu", "float32").state_dict().values()

    from transformers.utils import cached_file

    found = partial(cached_file, str(typed_path(source)), local_files_only=True)
    files = []
    for name in _CONFIGURATIONS:
        with suppress(OSError):  # timm keeps all in one file
            files.append(found(name))
    configurations = [of_file(Path(file)) for file in files if file]
    return of_values([*map(of_tensor, tensors), *configurations])
