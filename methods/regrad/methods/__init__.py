"""How autograd is made to compute a rule: one mechanism a file. `auto.py` chooses."""

from regrad.methods import int8_ranking, sparse_ranking
from regrad.methods.names import METHODS, method_names, register_method

__all__ = ["METHODS", "int8_ranking", "method_names", "register_method", "sparse_ranking"]
