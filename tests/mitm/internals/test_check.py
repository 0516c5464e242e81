import pytest
from mitmproxy.addons.proxyauth import ProxyAuth
from mitmproxy.proxy.layers.http import HttpLayer

from mitmcodex.mitm.internals import check
from mitmcodex.testing import Proxy, ProxyError
from tests.support import SCRIPT


def test_the_check_names_each_part_that_has_gone(monkeypatch):
    assert check.missing() == []
    monkeypatch.delattr(HttpLayer, "make_stream")
    monkeypatch.setitem(check._PARTS, "gone", "module")
    monkeypatch.setitem(check._PARTS, "addons.proxyauth:ProxyAuth", "authenticated renamed")
    assert not hasattr(ProxyAuth, "authenticated")  # only its instances have it
    assert check.missing() == [
        "addons.proxyauth:ProxyAuth.renamed",
        "proxy.layers.http:HttpLayer.make_stream",
        "gone.module",
    ]


def test_mitmdump_stops_with_a_message_before_it_imports_what_would_fail(tmp_path):
    script = tmp_path / "older.py"
    source = f"from mitmproxy.proxy.layers import http\ndel http.HttpStream\n{SCRIPT.read_text(encoding='utf-8')}"
    script.write_text(source, encoding="utf-8")
    with pytest.raises(ProxyError, match=r"(?s)exited.*lacks proxy\.layers\.http:HttpStream\._handle_event") as error:
        Proxy(script=script).__enter__()
    assert "Traceback" not in str(error.value)
