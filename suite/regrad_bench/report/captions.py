"""Text beside points, placed so that it hides no point, no line and no other text."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

MAX_CAPTIONS = 30  # a panel has room for no more
DOT = 10  # pixels
NEAR, FAR = 6.5, (18, 30)  # from the point, in points; a far caption is tied to it by a line
# The direction from the point, and the alignment; the best first.
DIRECTIONS = [
    ((0, 1), "center", "bottom"),
    ((0, -1), "center", "top"),
    ((1, 0), "left", "center"),
    ((-1, 0), "right", "center"),
    ((0.7, 0.7), "left", "bottom"),
    ((-0.7, 0.7), "right", "bottom"),
    ((0.7, -0.7), "left", "top"),
    ((-0.7, -0.7), "right", "top"),
]


class Caption(NamedTuple):
    text: str
    point: tuple[float, float]
    colour: str


class _Place(NamedTuple):
    settings: dict[str, Any]
    box: Bbox
    tie: Path | None  # in pixels

    def is_free(self, taken: Sequence[Bbox]) -> bool:
        blocked = self.tie and any(self.tie.intersects_bbox(box, filled=False) for box in taken)
        return not (blocked or self.box.count_overlaps(taken))

    def crossings(self, strokes: Sequence[Path]) -> int:
        return sum(path.intersects_bbox(self.box, filled=False) for path in strokes)

    def is_clear(self, taken: Sequence[Bbox], strokes: Sequence[Path]) -> bool:
        return self.is_free(taken) and not self.crossings(strokes)


def place_captions(figure: Figure, captions: Mapping[Axes, Sequence[Caption]]) -> None:
    """Call it last: room is found in the finished layout. A caption with no room is left out."""
    figure.draw_without_rendering()
    for axes, own in captions.items():
        strokes = [
            line.get_transform().transform_path(line.get_path())
            for line in axes.lines
            if line.get_linestyle() != "None"
        ]
        dots = [axes.transData.transform(caption.point) for caption in own]
        taken = [Bbox([dot - DOT / 2, dot + DOT / 2]) for dot in dots]
        labels = []
        for (text, point, colour), dot in zip(own[:MAX_CAPTIONS], dots, strict=False):
            label = axes.annotate(text, point, (0, 0), textcoords="offset points", size=8)
            label.set(color=colour, in_layout=False)
            labels.append((label, _places(axes, label, dot)))
        # The one with the least room chooses first.
        labels.sort(key=lambda each: sum(p.is_clear(taken, strokes) for p in each[1] if not p.tie))
        for label, places in labels:
            if not (free := [place for place in places if place.is_free(taken)]):
                label.remove()
                continue
            place = min(free, key=lambda each: each.crossings(strokes))
            label.set(**place.settings, bbox={"facecolor": "white", "linewidth": 0, "pad": 0.5})
            taken.append(place.box.padded(2))
            if place.tie:
                ends = axes.transData.inverted().transform(place.tie.vertices)
                axes.plot(*ends.T, color=label.get_color(), lw=0.6, scalex=False, scaley=False)
                strokes.append(place.tie)


def _places(axes: Axes, label: Annotation, dot: np.ndarray) -> list[_Place]:
    """Those within the panel, the nearest first."""
    places = []
    for distance, (direction, across, up) in product((NEAR, *FAR), DIRECTIONS):
        unit = np.array(direction)
        settings: dict[str, Any] = {"position": tuple(distance * unit), "ha": across, "va": up}
        label.set(**settings)
        box, reach = label.get_window_extent(), distance * axes.figure.dpi / 72
        tie = Path([dot + 0.75 * DOT * unit, dot + reach * unit]) if distance in FAR else None
        if all(axes.bbox.contains(*corner) for corner in box.corners()):
            places.append(_Place(settings, box, tie))
    return places
