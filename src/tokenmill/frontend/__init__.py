"""Open requests on the caller's side: their samples, their text and the streams that carry them."""
