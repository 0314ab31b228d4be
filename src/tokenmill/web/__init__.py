"""HTTP without a model, for the server and the proxy alike."""
