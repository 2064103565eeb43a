"""From a caller's prompt or chat to a valid request."""
