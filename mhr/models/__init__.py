"""T5 and BART on one set of layers, with import, export and sharding."""
