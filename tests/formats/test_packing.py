import struct

import numpy
import pytest
import scipy.linalg
import torch
from conformance import Case, build
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_lowbit import formats
from hf_lowbit.formats.scheme import WIDTHS, Scheme
from hf_lowbit.formats.tiles import gather_rows, pack, unpack

schemes = st.builds(
    lambda rows, columns, bits, group_size, portable: Scheme.for_shape(
        (rows, columns), bits, group_size, portable=portable
    ),
    st.integers(1, 70),
    st.integers(1, 700),
    st.sampled_from(WIDTHS),
    st.sampled_from(["auto", 32, 64, 128, 256, -1]),
    st.booleans(),
)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def arbitrary(scheme, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**scheme.bits, (scheme.out_features, scheme.padded_in), generator=generator)
    return codes.to(torch.uint8), torch.randn(scheme.out_features, scheme.groups, generator=generator).half()


@seeded
@given(schemes, st.integers(0, 2**32))
def test_unpacking_returns_what_was_packed(scheme, seed):
    codes, scales = arbitrary(scheme, seed)
    data = pack(codes, scales, scheme)
    assert data.shape == scheme.data_shape
    assert all(map(torch.equal, unpack(data, scheme), (codes, scales)))


@seeded
@given(schemes, st.lists(st.integers(0, 1000), min_size=1, max_size=40))
def test_gathering_rows_equals_packing_them(scheme, rows):
    (codes, scales), rows = arbitrary(scheme, 0), torch.tensor(rows) % scheme.out_features
    gathered = gather_rows(pack(codes, scales, scheme), scheme, rows)
    assert all(map(torch.equal, unpack(*gathered), (codes[rows], scales[rows])))


@pytest.mark.parametrize("bits", WIDTHS)
def test_no_bit_is_wasted(bits):
    scheme = Scheme.for_shape((256, 512), bits, 64, portable=True)
    assert formats.PackedWeight.empty(scheme, "cpu").data.nbytes == scheme.nbytes == 256 * 512 * (bits + 16 / 64) / 8


def read_as_documented(raw, column_scale, bits, group_size, rotation, rows, columns):
    """A reader written from docs/format.md alone."""
    padded = -(-columns // group_size) * group_size
    record_bytes = 32 + 2 * bits * group_size
    weight = numpy.zeros((rows, padded))
    for row, column in numpy.ndindex(rows, padded):
        lane, record = row % 16, (row // 16 * (padded // group_size) + column // group_size) * record_bytes
        (scale,), (word,) = (struct.unpack_from(kind, raw, record + 2 * lane) for kind in ("<e", "<H"))
        block, quad, byte = record + 32 + column % group_size // 32 * 64 * bits, column % 32 // 4, column % 4
        code = start = 0
        for width in (width for width in (8, 4, 2, 1) if bits & width):
            stored = raw[block + 64 * (start + quad % width) + 4 * lane + byte]
            code |= (stored >> quad // width * width) % 2**width << start
            start += width
        zero = 2 ** (bits - 1) - 0.5 + word % 32 * 2**bits / 128 if rotation else 2 ** (bits - 1)
        weight[row, column] = (code - zero) * scale
    if not rotation:
        return weight[:, :columns]
    weight = (weight.reshape(-1, rotation) @ scipy.linalg.hadamard(rotation) / rotation**0.5).reshape(rows, padded)
    return weight[:, :columns] * (column_scale.astype(numpy.int32) << 16).view(numpy.float32)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("bits", WIDTHS)
def test_the_documented_format_is_the_real_one(bits, portable):
    _, weight, _ = build(Case(bits, 64, portable, torch.float32, 1, 19, 100))
    columns = None if portable else weight.columns.numpy()
    documented = read_as_documented(weight.data.numpy().tobytes(), columns, *weight.scheme[:5])
    numpy.testing.assert_allclose(formats.dequantize(weight, torch.float64).numpy(), documented, atol=1e-12)
