"""HTTP and gRPC: decode a request, hand it to a session, encode the answer. No tensor logic."""
