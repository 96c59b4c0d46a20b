import pytest

from eagle_swap.utils import format_count, format_decimal


@pytest.mark.parametrize(
    ("count", "expected"), [(0, "0 CPU threads"), (1, "1 CPU thread"), (1024, "1,024 CPU threads")]
)
def test_format_count_is_singular_only_for_one(count, expected):
    assert format_count(count, "CPU thread") == expected


@pytest.mark.parametrize(
    ("value", "expected"), [(0, "0"), (1 / 97, "0.01"), (0.214, "0.21"), (1, "1.0"), (408.26, "408.3")]
)
def test_format_decimal_does_not_round_a_small_value_to_zero(value, expected):
    assert format_decimal(value) == expected
