"""Listeners, TLS and buffered connections. Nothing here is public."""
