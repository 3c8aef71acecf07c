"""The node's cache. It knows no format, and holds only what can be made again from the data.

`entries` is the one layout of its files. `blocks` holds entries that are fetched as they are needed
and evicted, and `kept` holds those that take a pass over all the data.
"""
