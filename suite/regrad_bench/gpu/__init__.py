"""`make bench-gpu`. It runs from a checkout, and needs only torch, torchvision and SciPy."""
