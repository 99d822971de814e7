"""All that touches the user's network. Parts reach it only through `network.Network`."""
