"""Starting work. A command makes a plan, and then hands the work to one launcher.

plan.py decides what `train` or `resume` means, and writes nothing. execution.py carries a plan out.
launcher.py says what a launcher does, and chooses its form: local.py, torchrun.py or on_ray/.
"""
