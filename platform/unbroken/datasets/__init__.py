"""From files to the batch of a step. Read it in this order.

sources/   Which files there are, which split each is for, and a reader for each format.
cache/     What a node keeps of them on its disk: fetched blocks, and decoded images.
sets/      `load_images` and `load_shards`, which give map-style data sets over those two.
order/     Which examples each step takes: shuffling, mixing, and packing into buckets.
batches    The loader. `prefetch` fetches blocks ahead of it, and `loader_workers` decode ahead.

A *shard* is a tar or Parquet file that can be read in parts. A *block* is consecutive examples of
one shard, which are fetched together. An *entry* is a file in the cache.
"""
