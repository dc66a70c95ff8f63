"""What a user would try instead of a rule, one a file. `dense.py` lists them."""
