"""Users' code: finding it, loading it, naming it in records and noticing that it changed."""
