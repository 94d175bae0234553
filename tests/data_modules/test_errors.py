import pytest

from data_modules.errors import truncated_list


@pytest.mark.parametrize(
    ("names", "expected"),
    [("", ""), ("ab", "a, b"), ("abc", "a, b, c"), ("abcd", "a, b and 2 more"), ("a" * 1002, "a, a and 1,000 more")],
    ids=["none", "at the limit", "one over", "two over", "many"],
)
def test_a_list_is_cut_only_where_that_saves_two_names_or_more(names, expected):
    assert truncated_list(iter(names), limit=2) == expected
