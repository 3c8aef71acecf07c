"""One flat, typed, frozen set of settings: how it is declared, read, layered and compared."""
