"""What an attack's record says of each image. It needs no torch."""

from collections import defaultdict
from statistics import fmean

from regrad_bench.records import Record


def successes_by_model(record: Record) -> dict[str, list[float]]:
    """Each image's fraction of successes over the seeds, after the last iteration."""
    last = max((each.iteration for each in record.transfer), default=0)
    by_seed: dict[str, list[list[bool]]] = defaultdict(list)
    for each in record.transfer:
        if each.iteration == last:
            by_seed[each.model].append(each.successes)
    return {
        model: [fmean(image) for image in zip(*seeds, strict=True)]
        for model, seeds in by_seed.items()
    }
