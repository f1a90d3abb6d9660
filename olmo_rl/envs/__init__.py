"""What answers the policy between its turns. All here speaks messages; `rollout/recorder.py` speaks tokens."""
