"""Sweeps on Ray Tune. A trial is an ordinary run, and all EMAs of a training share one."""
