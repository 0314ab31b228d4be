"""Turns schemas, other constraints and tools into the grammars that the engine follows."""
