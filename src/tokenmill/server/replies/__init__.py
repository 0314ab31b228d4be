"""The shapes of replies that several protocols share."""
