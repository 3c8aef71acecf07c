"""From files to the batch of a step. Read it in this order.

sources/   Which files there are, which split each is for, and a reader for each format.
cache/     What a node keeps of them on its disk: fetched blocks, and decoded images.
text/      Tokenising text into the cache, and packing it into sequences.
sets/      `load_images`, `load_shards` and `load_text`, which give map-style data sets over those.
order/     Which examples each step takes: shuffling, mixing, and packing into buckets.
batches    The loader. `prefetch` fetches blocks ahead of it, and `loader_workers` decode ahead.

A *shard* is a tar or Parquet file that can be read in parts. A *block* is consecutive examples of
one shard, which are fetched together. An *entry* is a file in the cache.
"""
