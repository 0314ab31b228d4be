"""One decoder, the families that vary it, and the loader."""
