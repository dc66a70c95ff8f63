"""`advise`: a small grid of the harness, and the choice among its cells."""
