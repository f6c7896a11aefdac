"""The formats of the SDK's requests and responses."""
