"""From a request to running workers: in this process, or on Ray."""
