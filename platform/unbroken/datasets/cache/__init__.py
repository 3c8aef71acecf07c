"""What a node keeps on its disk, so that nothing is fetched or decoded twice."""
