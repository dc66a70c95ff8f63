"""The Triton kernels as torch's ops: their schemas, their checks, and their reach in memory."""

import pytest
import torch

pytest.importorskip("triton")

WINDOW = ([1, 1], [0, 0], [1, 1])


@pytest.fixture(scope="module")
def ops(triton_device):
    from regrad.kernels.cuda import ops

    return ops


@pytest.fixture
def arguments(triton_device):
    """Good ones for each op, by name."""
    with triton_device:
        grad, x, weight = torch.randn(2, 4, 3, 3), torch.randn(2, 3, 4, 4), torch.randn(4, 3, 2, 2)
        x = x.contiguous(memory_format=torch.channels_last)
        layer = dict(zip(("stride", "padding", "dilation"), WINDOW, strict=True))
        layer |= {"grad": grad, "x": x, "weight": weight}
        draw = {"grad": grad, "run_examples": 29, "keep": 0.5, "variance": None}
        return {
            "top_entries": {"grad": grad, "k": 2, "by_map": True},
            "top_channels": {"grad": grad, "k": 2},
            "sample_entries": draw | {"starts": torch.full((1, 4), 99).int()},
            "sample_positions": draw | {"starts": torch.full((1, 1), 99).int()},
            "channel_backward": layer
            | {"order": torch.randperm(4).int(), "kept": 2, "needs": [True] * 3},
            "position_backward": layer
            | {
                "positions": torch.randperm(18).int(),
                "count": torch.tensor([5]).int(),
                "chances": torch.full((18,), 0.5),
                "needs": [True] * 2,
            },
        }


@pytest.mark.parametrize(
    "name",
    [
        "top_entries",
        "top_channels",
        "sample_entries",
        "sample_positions",
        "channel_backward",
        "position_backward",
    ],
)
def test_op_passes_opcheck(ops, arguments, name):
    op = getattr(torch.ops.regrad, f"cuda_{name}").default
    positional = tuple(arguments[name][argument.name] for argument in op._schema.arguments)
    assert set(torch.library.opcheck(op, positional).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("top_entries", {"k": 10}, "between 1 and 9"),
        ("top_channels", {"k": 0}, "between 1 and 4"),
        ("top_channels", {"grad": torch.Tensor.double}, "cannot hold torch.float64"),
        ("top_channels", {"grad": lambda grad: grad[:0]}, "an entry"),
        ("top_channels", {"grad": lambda grad: grad[:1].expand(2**28, 4, 3, 3)}, "take up to"),
        ("sample_entries", {"variance": 0.5}, "keep or variance"),
        ("sample_entries", {"run_examples": 1}, r"int32 of shape \(2, 4\)"),
        ("sample_positions", {"starts": torch.Tensor.long}, "int32"),
        ("channel_backward", {"kept": 5}, "5 of 4"),
        ("channel_backward", {"order": None}, "2 of 4"),
        ("channel_backward", {"order": lambda order: order[:3]}, "order must be 4"),
        ("channel_backward", {"x": torch.Tensor.half}, "x must be torch.float32"),
        ("channel_backward", {"x": lambda x: x[:, :, 1:]}, "do not fit"),
        ("channel_backward", {"weight": lambda weight: weight[:, 1:]}, "do not fit"),
        ("channel_backward", {"stride": [0, 1]}, "do not fit"),
        ("position_backward", {"stride": []}, "do not fit a Linear"),
        ("position_backward", {"chances": lambda chances: chances[1:]}, "chances must be 18"),
    ],
)
def test_bad_arguments_are_refused(ops, arguments, name, change, message):
    given = arguments[name]
    given |= {key: new(given[key]) if callable(new) else new for key, new in change.items()}
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(**given)


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["examples", "channels", "pixels"])
def test_offsets_past_32_bits(ops, triton_device, dim):
    """Each stride fits 32 bits, and twice it does not. The memory between is never touched."""
    far = 2**30 + 64
    try:
        memory = torch.empty(2 * far + 128, dtype=torch.float16, device=triton_device)
    except RuntimeError:
        pytest.skip("cannot reserve 4 GiB")
    strides = [9, 3, 1, 1]
    strides[dim] = far
    near = [torch.randn(3, 3, 3, 1, device=triton_device).half() for _ in range(3)]
    apart = [memory.as_strided(t.shape, strides, 32 * i).copy_(t) for i, t in enumerate(near)]
    starts = torch.full((1, 3), 2**23, dtype=torch.int32, device=triton_device)
    window = ([1, 1], [1, 0], [1, 1])

    def run(grad, x, weight):
        matrices = [tensor[:, :, 0, 0] for tensor in (grad, x, weight)]
        order = ops.top_channels(grad, 2)
        positions = ops.sample_positions(grad, starts[:, :1], 86, 0.7, None)
        return [
            order,
            *positions,
            ops.top_entries(matrices[0], 2, False),
            ops.sample_entries(grad, starts, 86, 0.5, None),
            *ops.channel_backward(grad, order, 2, x, weight, *window, [True] * 3),
            *ops.position_backward(grad, *positions, x, weight, *window, [True] * 2),
            *ops.channel_backward(matrices[0], None, 3, *matrices[1:], [], [], [], [True] * 3),
        ]

    torch.testing.assert_close(run(*apart), run(*near))
