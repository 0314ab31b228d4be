"""The ways in which tensors pass between a trainer and the workers. Both sides use them."""
