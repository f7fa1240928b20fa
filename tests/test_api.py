import pytest

import mmidax as mx


@pytest.mark.parametrize("keyword", ["max_type", "panels"])
def test_an_unknown_keyword_is_named_before_anything_is_read(keyword):
    for fit in (mx.fit, mx.inclust.fit):
        with pytest.raises(TypeError, match=rf"fit\(\) got an unexpected .* '{keyword}'"):
            fit("absent.h5ad", **{keyword: 3})
