"""What watches a run: its log, its profile, and what is kept of each evaluation."""
