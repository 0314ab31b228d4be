"""Turns a caller's input into the engine's plain `NewRequest`. Bad input ends here."""
