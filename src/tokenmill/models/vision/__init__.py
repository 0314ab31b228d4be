"""The towers that turn images into embeddings."""
