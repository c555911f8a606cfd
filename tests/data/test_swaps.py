import pytest

from capo_jax.data.swaps import Swaps


@pytest.mark.parametrize("header", ["", "from,to", "Term A;Term B", "original\tswap", "male_term,female_term", "0,1"])
def test_a_header_row_is_no_swap(header, tmp_path):
    (tmp_path / "swaps.csv").write_text(f"{header}\nmale,female\nhe,she\n")
    terms = Swaps.read(str(tmp_path / "swaps.csv")).terms
    assert terms == {"male": "female", "female": "male", "he": "she", "she": "he"}
