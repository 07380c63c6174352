import pytest

from hf_lowbit.text.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("written", "count"),
    [
        *((text, 8 * 10**9) for text in ("8GB", "8 gb", " 8G ", "8.0 Gb", "8\N{NO-BREAK SPACE}GB", "8e9", "8000MB")),
        *((text, 8 * 2**30) for text in ("8GiB", "8 gib", "8Gi", "8192 MiB")),
        ("7.5g", 7_500_000_000),
        (".5 TB", 5 * 10**11),
        ("1024 bytes", 1024),
        (7e8, 700_000_000),
    ],
)
def test_sizes_as_people_type_them(written, count):
    assert parse_size(written) == count


@pytest.mark.parametrize("bad", ["", "GB", "-8GB", "8 gigs", "0", "1e999", 0, -1, True, None, float("nan"), 10**400])
def test_a_bad_size_names_its_field(bad):
    with pytest.raises(ValueError, match="max_size must be a positive number of bytes"):
        parse_size(bad, "max_size")


@pytest.mark.parametrize("ambiguous", ["7,5GB", "1,500 MB"])
def test_a_comma_is_not_guessed_at(ambiguous):
    with pytest.raises(ValueError, match="ambiguous"):
        parse_size(ambiguous)


def test_sizes_print_in_binary_units():
    assert [format_size(count) for count in (5, 1536, 3 * 2**20, 2**30)] == ["5 B", "1.5 KiB", "3.0 MiB", "1.00 GiB"]
