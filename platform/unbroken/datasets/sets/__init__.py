"""`load_images` and `load_shards`: data sets over the sources, read through the cache."""
