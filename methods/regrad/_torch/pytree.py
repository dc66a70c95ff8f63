"""torch's walk over nested tuples, lists and dicts, which also knows other libraries' outputs."""

from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]
