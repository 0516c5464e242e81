from mitmproxy.proxy.layers.http import HttpLayer

from mitmcodex.mitm.internals import seam


def test_the_check_names_an_internal_that_has_gone(monkeypatch):
    assert seam.check() == []
    monkeypatch.delattr(HttpLayer, "make_stream")
    assert seam.check() == ["HttpLayer.make_stream"]
