import pytest

from mmnmt.data.sizing import UpdateSize, parse_token_count
from mmnmt.errors import UserError


def test_update_size_is_parsed_and_rounded_to_world_size(caplog):
    assert [parse_token_count(text) for text in ("4M", "64k", "1.5K", "25000")] == [4 * 2**20, 2**16, 1536, 25000]
    with pytest.raises(UserError, match="4M"):
        parse_token_count("4G")
    assert {UpdateSize.from_max_tokens(4 * 2**20, 8192, 32, ranks) for ranks in (1, 8, 256)} == {
        UpdateSize(4 * 2**20, 512, 32)
    }
    assert not caplog.text
    assert UpdateSize.from_max_tokens(4 * 2**20, 8192, 32, 24) == UpdateSize(4 * 2**20, 528, 32)
    assert "rounded up to 528" in caplog.text
