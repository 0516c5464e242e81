"""The plugins that come with mitmcodex. Each is imported only when it is turned on."""
