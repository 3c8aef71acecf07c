"""What earlier releases stored, upgraded as it is read. Only the newest formats are written.

Release 0.1 wrote checkpoints of format 1, and release 0.2 added format 2. These modules take and
give plain stored values, so the rest of the code knows one form of each file.
"""
