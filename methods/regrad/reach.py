"""Models saved by regrad 0.1 under `StraightThrough` name this empty forward hook."""


def _nothing(*_: object) -> None:
    pass
