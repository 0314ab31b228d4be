"""The HTTP server: one module per protocol, over one generation path."""
