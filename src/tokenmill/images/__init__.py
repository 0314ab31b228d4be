"""From where a picture is to what a tower takes: fetching, decoding and transformers' processors."""
