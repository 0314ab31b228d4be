"""Decides what runs when: the step loop, the scheduler and the block pool."""
