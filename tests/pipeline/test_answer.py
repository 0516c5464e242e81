from mitmcodex.testing import Reply


def test_events_that_a_gateway_labels_as_json_are_still_events(client, backend):
    backend.script(Reply(text="Hello", headers={"content-type": "application/json"}))
    assert client.ask("hi").text == "Hello"
