"""The channel between a proxy and the process that started it.

The starter listens on loopback, and names the port and a key in the proxy's environment. The proxy connects and sends
the key, and then one line of JSON for each event. A byte from the starter asks for an `Activity`. When the starter
closes its side, or dies, the proxy stops in order.

So nothing depends on the log's level or wording, on free disk space, or on signals, which Windows lacks.
"""

VARIABLE = "MITMCODEX_CHANNEL"
HOST = "127.0.0.1"
