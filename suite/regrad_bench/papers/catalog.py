"""The papers that `regrad reproduce` knows."""

from regrad_bench.papers import dwp, filter_pruning, meprop, meprop_cnn, straight_through

PAPERS = {
    module.PAPER.name: module.PAPER
    for module in (meprop, meprop_cnn, dwp, filter_pruning, straight_through)
}
