"""What a run reports as it goes: metrics, resource usage, profiles and the progress bar."""
