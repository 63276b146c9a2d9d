import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xlatrain.errors import InputError
from xlatrain.tpu.specs import parse_slice, spec_for


@pytest.mark.parametrize(
    ("name", "chips", "cores", "grid"),
    [
        ("v2-8", 4, 8, (2, 2)),
        ("v3-32", 16, 32, (4, 4)),
        ("v4-8", 4, 4, (2, 2, 1)),
        ("v4-32", 16, 16, (2, 2, 4)),
        ("v5p-128", 64, 64, (4, 4, 4)),
        ("v5e-1", 1, 1, (1, 1)),
        (" V5LitePod-8 ", 8, 8, (2, 4)),
        ("v6e-128", 128, 128, (8, 16)),
    ],
)
def test_a_name_gives_the_chips_that_google_rents_under_it(name, chips, cores, grid):
    tpu = parse_slice(name)
    assert (tpu.chips, tpu.cores, tpu.grid) == (chips, cores, grid)


@pytest.mark.parametrize("name", ["v5e", "v5-8", "v7x-8", "v5e-0", "v5e-3", "v4-1", "v5e-512", ""])
def test_other_names_are_refused(name):
    with pytest.raises(InputError, match=r"v5e|v4"):
        parse_slice(name)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.from_regex(r"v[2-6][ep]?-\d{1,3}", fullmatch=True) | st.text())
def test_any_name_is_refused_or_reads_back_the_same(name):
    try:
        tpu = parse_slice(name)
    except InputError:
        return
    assert parse_slice(tpu.name) == tpu


@pytest.mark.parametrize("generation", ["v2 or v3", "test chip", "v7x"])
def test_no_figures_are_guessed(generation):
    assert spec_for(generation) is None
