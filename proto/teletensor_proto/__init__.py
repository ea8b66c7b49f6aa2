"""What client and server agree on: dtypes, layouts, ops, errors and the wire. Not a public API."""
