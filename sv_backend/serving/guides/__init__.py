"""From a request's schema, regular expression or grammar to what llguidance can run."""
