"""How each built-in kind of rule runs."""
