"""The built-in recipes. They use the public API alone, so each is an example to copy."""
