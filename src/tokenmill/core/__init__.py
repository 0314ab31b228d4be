"""Plain data that every layer shares: config, parameters, outputs, messages and errors."""
