"""Text beside points, placed so that it hides no point and no other text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

MAX_CAPTIONS = 30  # a panel has room for no more
DOT = 10  # pixels
# The offset from the point, in points, and the alignment; the best place first.
PLACES: list[dict[str, Any]] = [
    {"position": (0, 6.5), "ha": "center", "va": "bottom"},
    {"position": (0, -6.5), "ha": "center", "va": "top"},
    {"position": (6.5, 0), "ha": "left", "va": "center"},
    {"position": (-6.5, 0), "ha": "right", "va": "center"},
    {"position": (4.5, 4.5), "ha": "left", "va": "bottom"},
    {"position": (-4.5, 4.5), "ha": "right", "va": "bottom"},
    {"position": (4.5, -4.5), "ha": "left", "va": "top"},
    {"position": (-4.5, -4.5), "ha": "right", "va": "top"},
]


class Caption(NamedTuple):
    text: str
    point: tuple[float, float]
    colour: str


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
        for text, point, colour in own[:MAX_CAPTIONS]:
            label = axes.annotate(text, point, (0, 0), textcoords="offset points", size=8)
            label.set(color=colour, in_layout=False)
            free = []
            for place in PLACES:
                label.set(**place)
                box = label.get_window_extent()
                if all(axes.bbox.contains(*c) for c in box.corners()) and not box.count_overlaps(
                    taken
                ):
                    crossed = sum(path.intersects_bbox(box, filled=False) for path in strokes)
                    free.append((crossed, place, box))
            if not free:
                label.remove()
                continue
            _, place, box = min(free, key=lambda each: each[0])
            label.set(**place, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5})
            taken.append(box.padded(2))
