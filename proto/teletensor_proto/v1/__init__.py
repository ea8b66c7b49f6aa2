"""The gRPC service definition and its generated stubs; `make proto` renews them."""
