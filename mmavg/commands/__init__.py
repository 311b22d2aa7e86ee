"""Working on a finished run: averaging its checkpoints, searching and reporting."""
