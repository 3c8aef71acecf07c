"""Adding up across microbatches and workers, in an order that never depends on the workers."""
