"""Reading tar and Parquet shards where they lie, a block at a time."""
