"""`override`: give torch ops another gradient for a block of code."""
