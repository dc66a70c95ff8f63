"""Published claims, each with the grid that tests it and the criterion that judges it."""

from regrad_bench.papers import dwp, filter_pruning, meprop, meprop_cnn, straight_through

PAPERS = {
    module.PAPER.name: module.PAPER
    for module in (meprop, meprop_cnn, dwp, filter_pruning, straight_through)
}
