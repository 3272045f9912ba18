"""What outlasts a process: named sandboxes, those of conversation threads, snapshots and cached setups."""
