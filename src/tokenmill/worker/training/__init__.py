"""A worker's service to a trainer: sleep, new weights, and the methods that the trainer adds."""
